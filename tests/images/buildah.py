"""Build and run container images with buildah, which needs neither a Docker engine nor a registry."""

import json
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BASE = "localhost/base"
_AUTHORITIES = "/etc/ssl/host-authorities.pem"


@dataclass(frozen=True)
class Buildah:
    """A store of images and containers, all of which lies in `folder`."""

    program: str
    folder: Path

    @property
    def command(self):
        places = [f"--root={self.folder}/store", f"--runroot={self.folder}/run"]
        return [self.program, "--storage-driver=vfs", *places]

    def call(self, *arguments):
        return subprocess.run(
            [*self.command, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def make_base(self, debootstrap):
        """Make what stands in for `python:3.11-slim-bookworm`: Debian 12, with Python and pip in /usr/local."""
        container = self.call("from", "scratch").strip()
        root = Path(self.call("mount", container).strip())
        packages = "--include=ca-certificates,python3-venv"
        subprocess.run([debootstrap, "--variant=minbase", packages, "bookworm", root], check=True)
        subprocess.run(["chroot", root, "/usr/bin/python3", "-m", "venv", "/usr/local"], check=True)
        for package in root.glob("var/cache/apt/archives/*.deb"):
            package.unlink()
        # The build has to trust whichever package mirror this machine trusts.
        (root / _AUTHORITIES.lstrip("/")).write_bytes(Path(ssl.get_default_verify_paths().cafile).read_bytes())
        path = "PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.call("config", f"--env={path}", f"--env=PIP_CERT={_AUTHORITIES}", container)
        self.call("commit", "--format=docker", "--rm", container, _BASE)

    def build(self, name, *arguments):
        """Build an image from the checkout, and make a container of it."""
        settings = ["--format=docker", "--isolation=chroot", "--pull-never", f"--from={_BASE}", f"--tag={name}"]
        subprocess.run([*self.command, "bud", *settings, *arguments, "."], cwd=ROOT, check=True)
        print(self.call("images", "--format={{.Name}} {{.Size}}", f"localhost/{name}"))
        self.call("from", "--pull-never", f"--name={name}", f"localhost/{name}")
        config = json.loads(self.call("inspect", "--type=image", f"localhost/{name}"))["Docker"]["config"]
        return Container(self, name, config)


@dataclass(frozen=True)
class Container:
    buildah: Buildah
    name: str
    config: dict

    def command(self, *words, data=None):
        """The command that runs `words` as the image's own user, with the folder `data` as /data."""
        volumes = [f"--volume={data}:/data"] if data else []
        return [*self.buildah.command, "run", "--isolation=chroot", *volumes, self.name, "--", *map(str, words)]

    def run(self, *words, data=None):
        return subprocess.run(self.command(*words, data=data), capture_output=True, text=True, timeout=300)
