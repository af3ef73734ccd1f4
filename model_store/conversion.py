"""Lowers one model's adapter: for the most general inputs that it can, and for a request's own."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from model_store.config import InputConfig
from model_store.errors import ConfigError, EmeritusError, ModelError, ShapeError, UnsupportedError
from model_store.graph.builder import Builder
from model_store.graph.finish import finish, required_shapes
from model_store.graph.network import Network
from model_store.graph.sizes import NeedsSize
from model_store.plans import Lowered, Plan, Recipe, Survey
from model_store.source import Source
from model_store.tensors import FREE, Shape, TensorSpec, numbered_names

Specs = tuple[TensorSpec, ...]

_RANKS = (2, 3, 4, 5, 1)
# Where no rank can batch, the likeliest to have been a batch all the same.
_UNPROVEN_RANKS = (4, 3, 2, 5, 1)
_TRIAL_SIZES = (224, 256, 32, 7)
_MAX_REMEMBERED = 256


class _SizesNeeded(Exception):
    """`NeedsSize`, with what the layers so far have required of the inputs."""

    def __init__(self, required: Mapping[str, Shape]) -> None:
        self.required = required


class _Fit(NamedTuple):
    """How far one guess at the ranks got."""

    inputs: Specs
    required: Mapping[str, Shape]
    general: Lowered | None
    example: Lowered | None


class Converter:
    def __init__(self, source: Source) -> None:
        self._config = config = source.config
        self.adapter = source.format.open(source.model_files, config)
        self._state = config.state or tuple(self.adapter.states)
        self._stateful = config.stateful or bool(self._state)
        self._suggested = _declare(self.adapter.inputs, config.inputs, self.adapter.names_inputs)
        self._declared = tuple(spec.unpin() for spec in self._suggested)
        self._last: tuple[Recipe, Network] | None = None
        self._tried: dict[tuple[Specs, bool], Lowered | None] = {}

    def network(self, recipe: Recipe) -> Network:
        """A network of the caller's own, to keep or to change."""
        last, self._last = self._last, None
        return last[1] if last and last[0] == recipe else self._lower(recipe)

    def _lower(self, recipe: Recipe) -> Network:
        b = Builder(recipe.inputs, stateful=self._stateful, shared_rows=recipe.shared_rows)
        try:
            return finish(b, self.adapter.lower(b, b.inputs), self._state)
        except NeedsSize as error:
            if all(FREE not in (spec.shape or ()) for spec in recipe.inputs):
                where = f"{b.layers[-1]}" if b.layers else "a layer"
                raise UnsupportedError(f"{where} needs a size that depends on the input's values") from error
            raise _SizesNeeded(required_shapes(b)) from error

    def _lower_free(self, inputs: Specs) -> tuple[Lowered, Network]:
        """With one batch axis if that can be proven, and otherwise with no size assumed to equal another."""
        recipe = Recipe(inputs=inputs, shared_rows=True)
        several = sum((spec.shape or ())[:1] == (FREE,) for spec in inputs) > 1
        network = self._lower(recipe)
        if several and not network.signature.batchable:
            obstacle, recipe = network.signature.batch_obstacle, Recipe(inputs=inputs)
            network = self._lower(recipe)
            network = replace(network, signature=replace(network.signature, batch_obstacle=obstacle))
        self._last = recipe, network
        return Lowered(recipe=recipe, signature=network.signature), network

    # Before any request

    def survey(self) -> Survey:
        fit = self._best_fit()
        hidden = {name for name, _ in self._state}
        sized = {pair.input.name: pair.input for pair in fit.general.signature.states} if fit.general else {}
        if fit.general:
            outputs = fit.general.signature.outputs
        elif fit.example:
            # An example cannot tell a fixed size from one that follows its own.
            specs = fit.example.signature.outputs
            outputs = tuple(replace(spec, shape=spec.shape and (FREE,) * len(spec.shape)) for spec in specs)
        else:
            outputs = tuple(TensorSpec(name) for name in self._config.outputs or ())
        return Survey(
            declared=tuple(spec for spec in self._declared if spec.name not in hidden),
            any_inputs=not (self.adapter.names_inputs or self._config.inputs or self._state),
            inputs=tuple(spec for spec in fit.inputs if spec.name not in hidden),
            outputs=outputs,
            usual_shapes=self._usual_shapes(fit.required),
            general=fit.general,
            example=fit.example,
            state_inputs=tuple(sized.get(spec.name, spec) for spec in fit.inputs if spec.name in hidden),
            stateful=self._stateful,
        )

    def _usual_shapes(self, required: Mapping[str, Shape]) -> dict[str, Shape]:
        usual = dict(required)
        for spec in self._suggested:
            if spec.shape is not None and spec.name in usual:
                sizes = zip(usual[spec.name], spec.shape, strict=True)
                usual[spec.name] = tuple(
                    suggested if axis and forced == FREE else forced for axis, (forced, suggested) in enumerate(sizes)
                )
        return usual

    def _best_fit(self) -> _Fit:
        if all(spec.shape is not None for spec in self._declared):
            try:
                return self._fit(self._declared)
            except ShapeError as error:
                raise (ConfigError if self._config.inputs else ModelError)(str(error)) from error
        fits, refusal = [], None
        for inputs in _rank_guesses(self._declared):
            try:
                fits.append(fit := self._fit(inputs))
            except ShapeError:
                continue
            except ModelError as error:
                refusal = refusal or error
                continue
            if fit.example and fit.example.signature.batchable:
                return fit
        if refusal and not any(fit.example for fit in fits):
            raise refusal

        def merit(fit: _Fit) -> tuple[bool, int]:
            rank = len(fit.inputs[0].shape or ())
            return not fit.example, _UNPROVEN_RANKS.index(rank) if rank in _RANKS else 0

        return min(fits, key=merit, default=_Fit(self._declared, {}, None, None))

    def _fit(self, inputs: Specs) -> _Fit:
        try:
            general, network = self._lower_free(inputs)
        except _SizesNeeded as needed:
            return _Fit(inputs, needed.required, None, self._trial(inputs, self._usual_shapes(needed.required)))
        return _Fit(inputs, network.required_shapes, general, general)

    def _trial(self, inputs: Specs, usual: Mapping[str, Shape]) -> Lowered | None:
        """A lowering for made-up sizes, which shows the outputs and any refusal that lies deeper in the network."""

        def pinned(rows: int, size: int) -> Specs:
            return tuple(
                spec.pin(
                    [known if known != FREE else size if axis else rows for axis, known in enumerate(usual[spec.name])]
                )
                for spec in inputs
            )

        for trial in dict.fromkeys(pinned(rows, size) for size in _TRIAL_SIZES for rows in (FREE, 1)):
            with suppress(_SizesNeeded, ShapeError):
                return self._lower_free(trial)[0]
        return None

    # For one request

    def measure(self, inputs: Specs, state_inputs: Specs) -> Lowered:
        """Lower for real sizes, which checks every one of them. Explicit state gets the sizes that fit."""
        if not state_inputs:
            return self._measure(inputs)
        failure: EmeritusError | None = None
        for rows in dict.fromkeys([*(inputs[0].shape or ()), 1]):
            given = {spec.name: spec for spec in inputs}
            for spec in state_inputs:
                if spec.shape is None:
                    raise ConfigError(f"state: declare the shape of {spec.name!r} under [[inputs]] in model.toml")
                declared = next(item for item in self._declared if item.name == spec.name)
                given[spec.name] = declared.pin([rows if size == FREE else size for size in spec.shape])
            try:
                return self._measure(tuple(given[spec.name] for spec in self._declared))
            except ShapeError as error:
                failure = failure or error
        assert failure is not None
        raise failure

    def _measure(self, inputs: Specs) -> Lowered:
        recipe = Recipe(inputs=inputs)
        network = self._lower(recipe)
        return Lowered(recipe=recipe, signature=network.signature, unusual=network.unusual)

    def plan(self, exact: Lowered) -> Plan:
        """The most general lowering that runs these inputs, unless a narrower one can batch where it cannot."""
        inputs = exact.recipe.inputs
        rows = {spec.shape[0] for spec in inputs if spec.shape and 0 in spec.pinned}
        choices = (tuple(spec.unpin() for spec in inputs), tuple(spec.unpin(only=0) for spec in inputs))
        found = []
        for choice in dict.fromkeys(choices[exact.unusual :]):
            if lowered := self._attempt(choice, shared_rows=len(rows) <= 1):
                found.append(lowered)
                if lowered.signature.batchable:
                    break
        chosen = next((lowered for lowered in found if lowered.signature.batchable), found[0] if found else exact)
        batchable = chosen.signature.batchable
        return Plan(
            recipe=chosen.recipe,
            batchable=batchable,
            states=tuple(pair.input for pair in exact.signature.states),
            row_bytes=(exact.signature.row_bytes or 0) // (max(rows) if batchable else 1),
        )

    def _attempt(self, inputs: Specs, shared_rows: bool) -> Lowered | None:
        key = inputs, shared_rows
        if key not in self._tried:
            if len(self._tried) >= _MAX_REMEMBERED:
                self._tried.clear()
            self._tried[key] = None
            with suppress(_SizesNeeded, ShapeError, UnsupportedError):
                self._tried[key] = self._lower_free(inputs)[0] if shared_rows else self._measure(inputs)
        return self._tried[key]


def _declare(stated: Sequence[TensorSpec], configured: Sequence[InputConfig], names_inputs: bool) -> Specs:
    """The files' inputs, with what `model.toml` says of them."""
    if configured and not names_inputs:
        names = numbered_names("input", len(configured))
        if not {item.name for item in configured} <= {spec.name for spec in stated}:
            stated = [TensorSpec(item.name or name) for item, name in zip(configured, names, strict=True)]
    specs = {spec.name: spec for spec in stated}
    seen = set()
    for position, item in enumerate(configured):
        name = item.name or (stated[position].name if position < len(stated) else f"number {position + 1}")
        if name not in specs:
            raise ConfigError(f"[[inputs]]: the model has no input {name!r}; its inputs are {', '.join(specs)}")
        if name in seen:
            raise ConfigError(f"[[inputs]]: {name!r} is declared twice")
        seen.add(name)
        spec = replace(specs[name], datatype=item.datatype or specs[name].datatype)
        if item.shape is not None:
            spec = replace(spec, shape=item.shape, pinned=())
            if (suggested := specs[name].shape) is not None and len(suggested) == len(item.shape):
                spec = spec.pin([old if new == FREE else new for old, new in zip(suggested, item.shape, strict=True)])
        specs[name] = spec
    return tuple(specs.values())


def _rank_guesses(declared: Specs) -> Iterator[Specs]:
    unknown = [spec.name for spec in declared if spec.shape is None]
    if len(unknown) <= 3:
        guesses = sorted(itertools.product(_RANKS, repeat=len(unknown)), key=lambda ranks: len(set(ranks)))
    else:
        # A long list is one input and its states.
        guesses = [(first, *[rest] * (len(unknown) - 1)) for rest in _RANKS for first in _RANKS]
    for guess in guesses:
        ranks = dict(zip(unknown, guess, strict=True))
        yield tuple(
            replace(spec, shape=(FREE,) * ranks[spec.name]) if spec.name in ranks else spec for spec in declared
        )
