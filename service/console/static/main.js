// The list of models, the chosen one, and the two dialogs.

import { callForJson, key, modelPath, setKey } from "./api.js";
import { drawCharts, sampleTraffic } from "./charts.js";
import { byId, element, shapeText, showState, whileBusy } from "./dom.js";
import { resetLayers, resetShapes, showLayers } from "./structure.js";
import { resetTrial } from "./trial.js";

const POLL_MS = 2000;

let models = [];
let chosen = { name: null, version: null };
let refusal = "";
let lastList, lastModel, lastPanels;

const linkTo = (name) => `#${new URLSearchParams({ model: name })}`;

async function refresh() {
  try {
    ({ models } = await callForJson("models"));
    showState(byId("connection"), "connected");
    await Promise.all([showChoice(), sampleTraffic()]);
  } catch (error) {
    if (error.status === 401) {
      if (byId("connection").dataset.state !== "needs a key") openKeyDialog();
      models = [];
    }
    showState(byId("connection"), error.status === 401 ? "needs a key" : "unreachable");
    if (!models.length) await showChoice();
  }
  drawTraffic();
}

const drawTraffic = () => drawCharts(byId("only-this").checked ? chosen.name : null);

async function showChoice() {
  const asked = new URLSearchParams(location.hash.slice(1)).get("model");
  const named = (name) => models.find((model) => model.name === name);
  const listed = named(asked) ?? named(chosen.name) ?? models.find((model) => model.state === "ready") ?? models[0];
  if (listed?.name !== chosen.name || (chosen.version && !listed.versions.includes(chosen.version))) {
    chosen = { name: listed?.name, version: null };
    refusal = "";
    byId("model").hidden = true;
  }
  showList();
  if (!listed) return;
  const wanted = chosen;
  const model = await callForJson(modelPath(wanted)).catch(() => null);
  if (model && wanted === chosen) showModel(model);
}

function showList() {
  const filter = byId("filter").value.toLowerCase();
  const shown = models.filter((model) => model.name.toLowerCase().includes(filter));
  byId("no-models").hidden = shown.length > 0 || byId("connection").dataset.state !== "connected";
  byId("no-models").textContent = models.length ? "No name matches." : "The repository is empty. Upload a model.";
  if (lastList === (lastList = JSON.stringify([shown, chosen.name]))) return;

  const focused = document.activeElement.hash;
  const items = shown.map(({ name, state, error, format, version }) => {
    const link = element(
      "a",
      { href: linkTo(name), title: name, ...(name === chosen.name && { "aria-current": "true" }) },
      element("b", {}, name),
      showState(element("span", { class: "state" }), state),
      element("small", {}, error ?? (format ? `${format}, version ${version}` : "")),
    );
    return element("li", {}, link);
  });
  byId("models").replaceChildren(...items);
  if (focused) items.find((item) => item.firstChild.hash === focused)?.firstChild.focus();
}

function showModel(model) {
  const ready = model.state === "ready";
  byId("model").hidden = false;
  if (lastModel === (lastModel = JSON.stringify([model, chosen, refusal]))) return;

  byId("name").textContent = model.name;
  showState(byId("state"), model.state);
  const facts = [model.format, model.device, sizeText(model.bytes), model.stateful && "stateful"];
  byId("facts").textContent = ready ? facts.filter(Boolean).join(" · ") : "";
  byId("failure").textContent = refusal || model.error;
  byId("load").textContent = ready ? "Reload" : "Load";
  if (!ready && document.activeElement === byId("unload")) byId("load").focus();
  byId("unload").hidden = byId("loaded").hidden = !ready;
  byId("version-choice").hidden = model.versions.length < 2;
  const options = model.versions.map((number) => new Option(number, number, false, number === chosen.version));
  byId("version").replaceChildren(new Option("default", ""), ...options);
  if (!ready) {
    lastPanels = null;
    return;
  }

  const tensors = (specs) => specs.map((spec) => `${spec.name} ${spec.datatype} ${shapeText(spec.shape)}`).join("; ");
  const rows = [
    ["Inputs", tensors(model.inputs), "mono"],
    ["Outputs", tensors(model.outputs), "mono"],
    ["Batching", model.batch_obstacle && `off: ${model.batch_obstacle}`],
    ["Notes", model.notes.join("; ")],
  ].filter(([, text]) => text);
  byId("signature").replaceChildren(
    ...rows.flatMap(([title, text, kind = ""]) => [element("dt", {}, title), element("dd", { class: kind }, text)]),
  );
  // What the user has typed survives anything short of another model or version.
  if (lastPanels === (lastPanels = JSON.stringify([chosen, model.version, model.inputs]))) return;
  for (const reset of [resetTrial, resetShapes, resetLayers]) reset({ ...model, version: chosen.version });
  if (!byId("layers").hidden) showLayers();
}

function sizeText(bytes) {
  return bytes < 2 ** 20 ? `${Math.ceil(bytes / 2 ** 10)} KB` : `${(bytes / 2 ** 20).toFixed(1)} MB`;
}

for (const action of ["load", "unload"]) {
  byId(action).onclick = () =>
    whileBusy(byId(action), async () => {
      const wanted = chosen;
      const error = await callForJson(modelPath({ name: wanted.name }, action), { method: "POST" }).then(
        () => "",
        ({ message }) => message,
      );
      if (wanted === chosen) [refusal, lastPanels, lastModel] = [error, error ? lastPanels : null, null];
      await refresh();
    });
}

const tabs = [...document.querySelectorAll('[role="tab"]')];
for (const [at, tab] of tabs.entries()) {
  tab.onclick = () => {
    for (const other of tabs) {
      other.ariaSelected = other === tab;
      other.tabIndex = other === tab ? 0 : -1;
      byId(other.getAttribute("aria-controls")).hidden = other !== tab;
    }
    if (!byId("layers").hidden) showLayers();
  };
  tab.onkeydown = (event) => {
    const next = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    tabs.at(next).focus();
    tabs.at(next).click();
  };
}

function openKeyDialog() {
  byId("key").value = key();
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

byId("open-key").onclick = openKeyDialog;
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  byId("key-dialog").close();
  showState(byId("connection"), "connecting");
  refusal = "";
  refresh();
};

byId("open-upload").onclick = () => {
  byId("upload-failure").textContent = "";
  byId("upload-dialog").showModal();
};
byId("upload-form").onsubmit = (event) => {
  event.preventDefault();
  whileBusy(byId("upload"), async () => {
    const name = byId("upload-name").value.trim();
    const body = new FormData();
    for (const file of byId("upload-files").files) body.append("files", file);
    byId("upload-failure").textContent = "";
    try {
      await callForJson(modelPath({ name }), { method: "PUT", body });
    } catch (error) {
      byId("upload-failure").textContent = error.message;
      return;
    }
    byId("upload-form").reset();
    byId("upload-dialog").close();
    location.hash = linkTo(name);
    await refresh();
  });
};
for (const button of document.querySelectorAll("[data-closes]")) button.onclick = () => button.closest("dialog").close();

byId("version").onchange = () => {
  chosen = { ...chosen, version: Number(byId("version").value) || null };
  showChoice();
};
byId("filter").oninput = showList;
byId("only-this").onchange = drawTraffic;
addEventListener("hashchange", () => showChoice().then(drawTraffic));

while (true) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
