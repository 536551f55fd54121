"use strict";

async function show(main) {
  const response = await fetch("openapi.json");
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  // Only the browser knows the path prefix that a proxy has added.
  const servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];
  SwaggerUIBundle({ domNode: main, spec: { ...(await response.json()), servers }, deepLinking: true, validatorUrl: null });
}

const main = document.getElementById("api");
show(main).catch((error) => (main.textContent = `Cannot load openapi.json: ${error.message}`));
