"""Check a webhook's addresses, so that a caller cannot make the service reach a private network."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

Networks = Sequence[IPv4Network | IPv6Network]
_NAT64 = IPv6Network("64:ff9b::/96")
_PUBLIC_IPV6 = IPv6Network("2000::/3")


class PrivateAddress(Exception):
    """Raised when a webhook's host has no address that may be called."""


def is_allowed(address: IPv4Address | IPv6Address, also: Networks) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    is_public = address.is_global and not address.is_multicast and (address.version == 4 or address in _PUBLIC_IPV6)
    return is_public or any(address in network for network in also)


def allowed_addresses(host: str, also: Networks) -> list[str]:
    """Resolve a host to those of its addresses that a webhook may be sent to.

    Connect to these, not to the name, which may lead elsewhere when it is looked up again. Raises `PrivateAddress`, or
    `OSError` if the name is not known.
    """
    try:
        found = dict.fromkeys(
            str(entry[4][0]) for entry in socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
        )
    except UnicodeError as error:
        raise OSError(f"{host} is not a host name") from error
    if allowed := [address for address in found if is_allowed(ip_address(address), also)]:
        return allowed
    raise PrivateAddress(f"{host} is a private address")
