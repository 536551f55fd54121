"""The work of the REST routes: decoding a body, issuing its instructions and rendering the reply."""
