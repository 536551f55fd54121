// Requests to the server, and the token that they carry.

const TOKEN_KEY = `tensorwire-token:${location.pathname}`; // one host may proxy several servers
const PATIENCE_MS = 15000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

export function request(method, path, ...stops) {
  const headers = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  const signal = AbortSignal.any([...stops, AbortSignal.timeout(PATIENCE_MS)]);
  return fetch(path, { method, headers, signal, cache: "no-store" });
}
