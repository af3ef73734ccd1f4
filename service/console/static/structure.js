// "Layers" and "Shapes".

import { callForJson, curlLine, modelPath } from "./api.js";
import { byId, command, element, muted, outlet, shapeText, table } from "./dom.js";

const layersOutlet = outlet(byId("layers"));
const shapesOutlet = outlet(byId("shapes-answer"));
let layersPath, shapesPath;

export const usualShape = (model, { name, shape }) =>
  (model.usual_shapes[name] ?? shape).map((size) => (size < 0 ? 1 : size));

export function resetLayers(model) {
  layersPath = modelPath(model, "layers");
}

export function showLayers() {
  layersOutlet("Reading the layers…", async () => {
    const { layers, parameters, shapes } = await callForJson(layersPath);
    if (!layers.length) return [muted("The input shapes cannot be worked out. State them in model.toml.")];
    const inputs = Object.entries(shapes ?? {}).map(([name, shape]) => `${name} ${shapeText(shape)}`);
    const sized = inputs.length ? `, sized for ${inputs.join(", ")}` : "";
    const rows = layers.map((layer) => [
      layer.name,
      layer.type,
      layer.outputs.map((output) => shapeText(output.shape)).join(" "),
      layer.parameters ? layer.parameters.toLocaleString("en") : "",
    ]);
    return [
      muted(`${layers.length} layers and ${parameters.toLocaleString("en")} parameters${sized}`),
      table("Layers", { Layer: "", Type: "", "Output shape": "mono", Parameters: "number" }, rows),
    ];
  });
}

export function resetShapes(model) {
  shapesPath = modelPath(model, "shape");
  const fields = model.inputs.map((input) => {
    const value = usualShape(model, input).join(", ");
    const field = element("input", { class: "mono", "data-input": input.name, value, spellcheck: false });
    return element("label", { class: "field" }, `Shape of ${input.name}`, field);
  });
  byId("shape-fields").replaceChildren(...fields);
  shapesOutlet("The output shapes for any input shapes, without running the model.");
}

/** "8, 3, 224", "[8 3 224]" and "8x3x224" are the same. What is no number is left for the server to refuse. */
function sizesOf(text) {
  return text.split(/[\s,x×[\]()]+/i).filter(Boolean).map((size) => (/^-?\d+$/.test(size) ? Number(size) : size));
}

byId("shapes-form").onsubmit = (event) => {
  event.preventDefault();
  const fields = [...byId("shape-fields").querySelectorAll("input")];
  const inputs = Object.fromEntries(fields.map((field) => [field.dataset.input, sizesOf(field.value)]));
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify({ inputs }) };
  const line = command(curlLine(shapesPath, request));
  shapesOutlet("Asking…", async () => {
    const { outputs } = await callForJson(shapesPath, request);
    const rows = Object.entries(outputs).map(([name, shape]) => [name, shapeText(shape)]);
    return [table("Output shapes", { Output: "", Shape: "mono" }, rows), line];
  });
};
