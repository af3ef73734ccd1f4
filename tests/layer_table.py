"""Prints docs/layers.md from the registry: `make docs`."""

import textwrap

from model_store import supported_layers
from model_store.formats import FORMATS

HEAD = """\
# Supported layers

`make docs` generates this page from the registry. A model with any other layer is refused at load, and you can
[add that layer yourself](plugins.md). Each format's page says which settings of these layers are refused.
"""


def page():
    sections = [HEAD]
    for format in FORMATS.values():
        names = supported_layers(format.name)
        listing = textwrap.fill(", ".join(f"`{name}`" for name in names), 120, break_on_hyphens=False)
        lead = f"{len(names)} {format.title} layer types ([details](formats/{format.name}.md)):"
        if format.name == "onnx":
            lead = "Every operator that onnxruntime runs ([details](formats/onnx.md)). These are known by name:"
        sections.append(f"## {format.name}\n\n{lead}\n\n{listing}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
