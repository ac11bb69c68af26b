"""Write the gRPC stubs, or with --check fail if the committed ones are stale."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate(out: Path) -> None:
    protos = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    outputs = [f"--{plugin}_out={out}" for plugin in ("python", "grpc_python")]
    outputs += [f"--{plugin}_out=quiet:{out}" for plugin in ("mypy", "mypy_grpc")]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos]
    subprocess.run(command, check=True, env=os.environ | {"PATH": path})


def stubs(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("hyperfed/v1/*_pb2*")}


def main() -> None:
    if "--check" not in sys.argv:
        generate(ROOT / "sdk")
        return
    with tempfile.TemporaryDirectory() as fresh:
        generate(Path(fresh))
        if stubs(Path(fresh)) != stubs(ROOT / "sdk"):
            sys.exit("the gRPC stubs are stale; run `make generate`")


if __name__ == "__main__":
    main()
