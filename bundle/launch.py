"""Set up MONAI Label's or MONAI Deploy's environment, if need be, and run the app in it.

Label needs pydicom 2 and Deploy needs pydicom 3, so each has its own. Both borrow torch and calfuse from this one.
"""

import argparse
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from functools import partial
from pathlib import Path

from filelock import FileLock

from calfuse.errors import CalfuseError
from calfuse.locations import find_checkpoint
from calfuse.runs.bundle import BUNDLE_NAME, write_bundle
from calfuse.runs.checkpoint import load_model
from calfuse.settings.records import TrainSettings

HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))
# Installed without their dependencies. Label's would bring sam2, and pydicom-seg's an old NumPy.
# Deploy installs into the monai package itself, so it needs its own copy of that.
BARE = {
    "label": ["monailabel==0.8.5", "pydicom-seg==0.4.1"],
    "deploy": [f"monai=={importlib.metadata.version('monai')}"],
}


def environment(app: str) -> Path:
    """The app's environment, beside this one. It is built again whenever its requirements change."""
    folder = Path(f"{sys.prefix}-{app}")
    lines, stamp = (HERE / app / "requirements.txt").read_text().splitlines(), folder / "installed.txt"
    needed = [line for line in lines if not line.startswith(("#", "calfuse"))]
    wanted = "\n".join([*needed, *BARE[app], str(PACKAGES)])
    with FileLock(f"{folder}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Setting up {folder}", flush=True)
            venv.create(folder, clear=True, symlinks=os.name != "nt", with_pip=True)
            install = [str(_python_of(folder)), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
            subprocess.run([*install, "--no-deps", *BARE[app]], check=True)
            (_packages_of(folder) / "zz_calfuse.pth").write_text(f"import site; site.addsitedir({str(PACKAGES)!r})\n")
            subprocess.run([*install, *needed], check=True)
            stamp.write_text(wanted)
    return folder


def _python_of(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def _packages_of(folder: Path) -> Path:
    return folder / PACKAGES.relative_to(sys.prefix)


def label(arguments: argparse.Namespace) -> int:
    source = arguments.checkpoint
    packaged = source and (source / "configs" / "inference.json").is_file()
    checkpoint = source / "models" / "model.pt" if packaged else find_checkpoint(source)
    description = load_model(checkpoint, trust_code=arguments.trust_code).describe()
    folder = environment("label")
    with tempfile.TemporaryDirectory() as work:
        app, studies = Path(work, "app"), arguments.studies or Path(work, "studies")
        stock = folder / "monailabel" / "sample-apps" / "monaibundle"
        shutil.copytree(stock if arguments.stock else HERE / "label", app)
        if packaged and not arguments.trust_code:
            shutil.copytree(source, app / "model" / BUNDLE_NAME)
        else:
            write_bundle(checkpoint, description, app / "model" / BUNDLE_NAME, arguments.trust_code)
        # Label's defaults would listen on every interface and contact the model zoo.
        options = {"models": BUNDLE_NAME, "zoo_source": "ngc", "sam2": "false", "skip_trainers": "true"}
        options |= {"trust_code": str(arguments.trust_code).lower(), "runs": str(arguments.runs.absolute())}
        command = [HERE / "label" / "serve.py", ",".join(_origins(arguments)), "start_server"]
        command += ["--app", app, "--studies", studies]
        command += ["--host", "127.0.0.1", "--port", str(arguments.port)]
        command += [word for option in options.items() for word in ("--conf", *option)]
        # With DICOMweb, Label downloads dcmqi unless it is on the path.
        programs = [str(Path(python).parent) for python in (_python_of(folder), sys.executable)]
        variables = os.environ | {"PATH": os.pathsep.join([*programs, os.environ["PATH"]])}
        return subprocess.call([_python_of(folder), *map(str, command)], env=variables)


def _origins(arguments: argparse.Namespace) -> list[str]:
    """The web pages that may call the server: its own, and those that the flag or Label's variable names."""
    own = [f"http://{host}:{arguments.port}" for host in ("127.0.0.1", "localhost")]
    named = [*arguments.allow_origin, *json.loads(os.environ.get("MONAI_LABEL_CORS_ORIGINS", "[]"))]
    return own + [origin.rstrip("/") for origin in named]


def deploy(arguments: argparse.Namespace) -> int:
    checkpoint = find_checkpoint(arguments.checkpoint)
    # A bad checkpoint gets its one line here, not a traceback from inside Holoscan.
    load_model(checkpoint, trust_code=arguments.trust_code)
    if not arguments.input.is_dir():
        raise CalfuseError(f"{arguments.input} is not a folder. Name the folder of a DICOM study.")
    python = _python_of(environment("deploy"))
    libraries = [str(PACKAGES / "nvidia" / "cu13" / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    variables = {
        "HOLOSCAN_LOG_LEVEL": "ERROR",
        **os.environ,
        "CALFUSE_TRUST_CODE": str(int(arguments.trust_code)),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
    }
    options = ["--input", arguments.input, "--output", arguments.output, "--model", checkpoint]
    return subprocess.call([python, HERE / "deploy" / "app.py", *options], env=variables)


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    apps = parser.add_subparsers(required=True)
    server = apps.add_parser("label", help="Start a MONAI Label server on 127.0.0.1.")
    server.add_argument("--checkpoint", type=Path, help="A model.pt, a run folder or a packaged bundle.")
    server.add_argument("--studies", help="A folder of images for Label to list, or a DICOMweb server's address.")
    server.add_argument("--allow_origin", nargs="+", default=[], help="Other web pages that may call the server.")
    server.add_argument("--runs", type=Path, default=Path("runs"), help="Where fine-tuned models go.")
    server.add_argument("--port", type=int, default=8000)
    server.add_argument("--stock", action="store_true", help="Use Label's own monaibundle app, which only classifies.")
    server.set_defaults(run=label)
    app = apps.add_parser("deploy", help="Run the MONAI Deploy app on one DICOM study.")
    app.add_argument("--checkpoint", type=Path, help="A model.pt or a run folder.")
    app.add_argument("--input", type=Path, required=True, help="The study's folder.")
    app.add_argument("--output", type=Path, required=True, help="Where the reports go.")
    app.set_defaults(run=deploy)
    for each in (server, app):
        text = "Allow the checkpoint to run a network or transform from outside calfuse, MONAI and timm."
        each.add_argument(
            "--trust_code",
            nargs="?",
            const=True,
            type=partial(TrainSettings.declared()["trust_code"].convert, "trust_code"),
            default=False,
            help=text,
        )
    arguments = parser.parse_args()
    try:
        return arguments.run(arguments)
    except (CalfuseError, subprocess.CalledProcessError) as error:
        return f"calfuse: {error}"
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
