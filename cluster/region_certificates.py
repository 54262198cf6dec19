"""Makes the certificates that regions know each other by, and checks ones that were given."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from warmroute.router.regions.tls import certified_name

_PEM = serialization.Encoding.PEM
_AUTHORITY = "warmroute regions"
_AUTHORITY_DAYS = 20 * 365
_USES = {ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH}
# Another region's clock may be behind.
_BACKDATED = timedelta(days=1)

# A certificate and its key, as PEM.
Pair = tuple[bytes, bytes]


def make_authority() -> Pair:
    return _make(_AUTHORITY, None, _AUTHORITY_DAYS, x509.BasicConstraints(ca=True, path_length=0))


def certify(region: str, authority: Pair, days: float) -> Pair:
    names = x509.SubjectAlternativeName([x509.DNSName(certified_name(region))])
    return _make(region, authority, days, names, x509.ExtendedKeyUsage(list(_USES)))


def read_certificates(text: bytes) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(text)
    except ValueError:
        raise ValueError("holds no PEM certificate") from None


def check_key(certificate: bytes, key: bytes) -> None:
    """Raises ValueError, as do the other checks."""
    try:
        public_key = serialization.load_pem_private_key(key, None).public_key()
    except (ValueError, TypeError):
        raise ValueError("holds no PEM private key, or one that needs a password") from None
    if public_key != read_certificates(certificate)[0].public_key():
        raise ValueError("is not the key of that certificate")


def check_certificate(region: str, certificate: bytes, authority: bytes) -> None:
    """Dates are left to the router: an expired certificate must not keep a region from starting."""
    chain = read_certificates(certificate)
    names: list[str] = []
    for extension in (each.value for each in chain[0].extensions):
        if isinstance(extension, x509.SubjectAlternativeName):
            names = [name.lower() for name in extension.get_values_for_type(x509.DNSName)]
        elif isinstance(extension, x509.ExtendedKeyUsage) and not set(extension) >= _USES:
            raise ValueError("must be usable by both TLS servers and TLS clients")
    if certified_name(region) not in names:
        found = ", ".join(names) or "no DNS name"
        raise ValueError(f"is for {found}, but the region {region} needs {certified_name(region)}")
    for signer in read_certificates(authority):
        for each in chain:
            with suppress(ValueError, TypeError, InvalidSignature):
                return each.verify_directly_issued_by(signer)
    raise ValueError("was not signed by the `authority`")


def _make(name: str, authority: Pair | None, days: float, *extensions: x509.ExtensionType) -> Pair:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    draft = x509.CertificateBuilder(
        issuer_name=read_certificates(authority[0])[0].subject if authority else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _BACKDATED,
        not_valid_after=now + timedelta(days=days),
    )
    for extension in extensions:
        draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    signer = serialization.load_pem_private_key(authority[1], None) if authority else key
    signed = draft.sign(signer, hashes.SHA256())  # type: ignore[arg-type]
    unlocked = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return signed.public_bytes(_PEM), key.private_bytes(_PEM, *unlocked)
