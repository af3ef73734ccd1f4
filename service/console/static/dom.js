// Everything reaches the page as text nodes. The Content-Security-Policy forbids any other way.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const namespace = ["svg", "path"].includes(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const node = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const muted = (text) => element("p", { class: "muted" }, text);
export const failure = (error) => element("p", { class: "error", role: "alert" }, error.message);
export const shapeText = (shape) => (shape ? `[${shape.join(", ")}]` : "unknown");

export function showState(node, state) {
  if (node.dataset.state !== state) node.textContent = node.dataset.state = state;
  return node;
}

/** `columns` maps each heading to the class of its cells. */
export function table(label, columns, rows) {
  const classes = Object.values(columns);
  const body = element("tbody");
  for (const row of rows) {
    body.append(element("tr", {}, ...row.map((text, at) => element("td", { class: classes[at] }, text))));
  }
  const headings = Object.entries(columns).map(([text, kind]) =>
    element("th", kind === "number" ? { class: kind } : {}, text),
  );
  const whole = element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body);
  return element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, whole);
}

export function command(line) {
  const text = element("pre", { class: "curl", tabindex: 0 }, line);
  const copy = element("button", { "aria-label": "Copy the curl line" }, "Copy");
  copy.onclick = async () => {
    getSelection().selectAllChildren(text);
    // Browsers offer the clipboard only over HTTPS and on loopback.
    await navigator.clipboard?.writeText(line);
    copy.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
  return element("div", { class: "command" }, text, copy);
}

/** A part of the page that shows only the latest thing asked of it, in whatever order the answers come. */
export function outlet(node) {
  let turn = 0;
  return async (waiting, work) => {
    const mine = ++turn;
    node.replaceChildren(muted(waiting));
    const children = await work?.().catch((error) => [failure(error)]);
    if (children && mine === turn) node.replaceChildren(...children);
  };
}

/** Unlike `disabled`, this leaves the keyboard's focus on the button. */
export async function whileBusy(button, work) {
  if (button.ariaDisabled) return;
  button.ariaDisabled = "true";
  try {
    await work();
  } finally {
    button.ariaDisabled = null;
  }
}
