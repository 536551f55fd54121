"""A certificate for loopback, from an authority that nobody trusts unless told to."""

import trustme


def for_loopback(folder):
    """The flags that make a server use it, and the authority's file."""
    authority, pem, ca = trustme.CA(), folder / "server.pem", folder / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return ["--tls-cert", pem, "--tls-key", pem], ca
