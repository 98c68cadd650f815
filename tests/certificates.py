"""A throwaway certificate authority, and one certificate that serves both the server and its clients."""

import trustme


def make_certificates(folder):
    """Returns the paths, under the names of jetfarm's settings."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    files = {
        "tls_ca": authority.cert_pem,
        "tls_cert": certificate.cert_chain_pems[0],
        "tls_key": certificate.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(folder / f"{name}.pem")
    return {name: str(folder / f"{name}.pem") for name in files}
