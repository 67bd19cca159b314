from commands import TINY, flags, python

COUNT = """
import sys
from calfuse.cli import main
assert not main(["train", *sys.argv[1:]])
loaded = {name: module.__file__ for name, module in sys.modules.items() if name.startswith("calfuse")}
assert not [name for name in loaded if "calfuse.studies" in name]
print(sum(len(open(path, encoding="utf-8").readlines()) for path in loaded.values()))
"""


def test_training_on_slices_loads_only_the_bundles_half(tmp_path, phantoms):
    done = python("-c", COUNT, *flags(**TINY, dataset_dir=phantoms, output_dir=tmp_path))
    assert int(done.stdout.split()[-1]) < 12_000
