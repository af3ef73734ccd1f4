// Calls to the server, and the same calls as curl lines.

const KEY = "emeritus-key";

export const key = () => sessionStorage.getItem(KEY) ?? "";
export const setKey = (value) => sessionStorage.setItem(KEY, value.trim());

export function modelPath({ name, version }, action) {
  const steps = ["models", encodeURIComponent(name), ...(version ? ["versions", version] : []), action];
  return steps.filter(Boolean).join("/");
}

/** Throws the server's own message, with `status`. */
export async function call(path, { headers, ...options } = {}) {
  const authorization = key() ? { Authorization: `Bearer ${key()}` } : {};
  const reply = await fetch(path, { ...options, cache: "no-store", headers: { ...headers, ...authorization } });
  if (reply.ok) return reply;
  const { error = `HTTP ${reply.status}` } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(error), { status: reply.status });
}

export const callForJson = async (path, options) => (await call(path, options)).json();

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** The key itself is left out, so that the line is safe to share. */
export function curlLine(path, { headers, body }, ...extra) {
  const words = [
    ...Object.entries(headers).flatMap(([name, value]) => ["-H", `${name}: ${value}`]),
    ...(body instanceof File ? ["--data-binary", `@${body.name}`] : ["--data-raw", body]),
    ...extra,
    new URL(path, document.baseURI).href,
  ];
  const authorization = key() ? ['-H "Authorization: Bearer $EMERITUS_API_KEY"'] : [];
  return ["curl", ...authorization, ...words.map(quoted)].join(" ");
}
