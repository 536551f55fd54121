"use strict";

// Without `validatorUrl: null`, Swagger UI may ask a public service to check the document.
SwaggerUIBundle({ dom_id: "#api", url: new URL("openapi.json", location.href).href, deepLinking: true, validatorUrl: null });
