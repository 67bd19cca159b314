"""Every setting, once: its type, default, range and help. The top of each config is written from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, dataclass_transform

from calfuse.errors import CalfuseError
from calfuse.settings import ranges
from calfuse.settings.ranges import FLAG, PATH, SEED, SPLIT, TEXT, matching, number, one_of, several, whole

_PAPERS = """dataset_dir architecture pretrained image_size attention epochs batch_size learning_rate weight_decay
    validation_fraction select_by seed""".split()


@dataclass(frozen=True)
class Setting:
    default: Any
    range: ranges.Range
    help: str
    # Where its config has it: above the wiring, below it, or only in an `overlay` that needs it.
    place: str = "top"

    @property
    def explanation(self) -> str:
        return f"{self.help} It is {self.range.expected}." if self.range.shown else self.help

    def convert(self, name: str, value: Any) -> Any:
        try:
            return self.range.parse(value)
        except (LookupError, TypeError, ValueError):
            raise CalfuseError(f"{name} must be {self.range.expected}, not {str(value)[:200]!r}.") from None


def setting(default: Any, range: ranges.Range, help: str, place: str = "top") -> Any:
    return field(metadata={"setting": Setting(default, range, help, place)})


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each command's subclass has its settings as fields.

    `config` is the whole config as plain data, which alone repeats the command. `written` gives one of its entries with
    the references filled in. `passed_on` is what `compare` hands to `train`.
    """

    config: Mapping[str, Any]
    written: Callable[[str], Any]
    passed_on: Mapping[str, Any]
    output_dir: Path = setting(None, PATH.optional, "Where the results go. Unset: a new folder under runs/.")

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        own = {part.name: part.metadata["setting"] for part in fields(cls) if part.metadata}
        return dict(sorted(own.items(), key=lambda item: item[0] != "dataset_dir"))

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.declared()}


class _Tables(Settings):
    encoding: str | None = setting(
        None,
        ranges.ENCODING.optional,
        "A table's text encoding, such as cp1251 or shift_jis. Unset: UTF-8, UTF-16 or Windows-1252.",
    )


class _Labels(_Tables):
    class_map: Mapping[str, str] | None = setting(
        None, ranges.CLASS_MAP, 'Renames for classes, such as "GBM=glioma,control=no_tumor".'
    )


class _MaskLabels(Settings):
    mask_labels: list[int] | str | None = setting(
        None,
        ranges.MASK_LABELS,
        "Which part of a mask counts: core, whole, enhancing, or its values, such as 1,4. Unset: the whole lesion.",
    )


class _Masks(_MaskLabels, _Labels):
    @property
    def reading(self) -> dict[str, Any]:
        """The settings that `find_labelled` needs, as its keyword arguments."""
        return {"class_map": self.class_map, "encoding": self.encoding, "mask_labels": self.mask_labels}


class _Page(Settings):
    show_images: bool = setting(True, FLAG, "false leaves every patient's image and name out of the report.")


class _SplitPage(_Page):
    by: str | None = setting(None, TEXT.optional, "A column of your table, such as site, by which to split the report.")


class _Model(Settings):
    checkpoint: Path | list[Path] | str | None = setting(
        None,
        ranges.CHECKPOINTS,
        "A model.pt, its run folder, or `fusion` for the paper's. Several make an ensemble. Unset: the scan model.",
    )
    trust_code: bool = setting(False, FLAG, "Allow a checkpoint to run code from outside calfuse, MONAI and timm.")


class DeviceSettings(Settings):
    # Once the settings are checked, it is a torch.device.
    device: Any = setting(
        "auto", matching(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, mps, cuda or cuda:N", True), "Where the network runs."
    )


class _Studies(_Tables):
    series: str = setting(
        "auto", TEXT, "Which series to use: auto for each study's contrast T1, all, a sequence, or a part of a name."
    )


class _Running(DeviceSettings, _Model, _Studies):
    cache_dir: Path | None = setting(
        None, PATH.optional, "A folder that caches the training slices and a frozen transformer's outputs."
    )


class ListSettings(_Studies):
    """List each scan's patient, study, date and sequence from the headers, in a table to correct and give back."""

    dataset_dir: Path | None = setting(None, PATH.optional, "One file, a folder, or a table with a path column.")
    frame: int | None = setting(None, whole(0, 100_000).optional, "Which volume of a 4D file, counting from 0.")


class InferenceSettings(_SplitPage, _Running):
    atlas: Path | None = setting(
        None, PATH.optional, "A volume of regions in MNI space, beside its table of index and name. Unset: the lobes."
    )
    coverage: float | None = setting(
        None, number(0.5, 0.999).optional, "Add conformal prediction sets, which hold the true class this often."
    )
    batch_size: int = setting(16, whole(1, 65_536), "Slices in each step.")
    precision: str = setting(
        "float32", ranges.PRECISION, "float32 gives the same answers everywhere; auto is bfloat16 on a GPU that has it."
    )
    runtime: str = setting(
        "auto",
        one_of("auto", "torch", "onnx"),
        "What runs the network. With auto, `calfuse predict` uses model.onnx on a CPU, and a config its own `network`.",
    )


class PredictSettings(_MaskLabels, InferenceSettings, ListSettings):
    """Give each study a verdict and an outline, and each slice its class. Needs no labels."""

    resume: bool = setting(False, FLAG, "Continue the run in output_dir, with the inputs that are new or have changed.")
    masks: Path | bool | None = setting(
        None,
        ranges.MASKS,
        "Another tool's masks to measure and check: a folder, a table or a file. With no value, those in dataset_dir.",
    )
    change_margin: float | None = setting(
        None,
        number(0, 10).optional,
        "The share by which an unchanged tumor's volumes may differ. Unset: the model's own, and 0 for your masks.",
    )


class _Shifts(Settings):
    shift: bool = setting(False, FLAG, "Repeat each test under five simulated changes of acquisition.")


class EvaluateSettings(_Shifts, InferenceSettings, _Masks):
    """Score a checkpoint on a labelled set, and audit that set against the model's training data."""

    dataset_dir: Path | None = setting(
        None, PATH.optional, "Class folders, a download, a table or a JSON list. Unset: BT-MRI, from Kaggle."
    )
    shrink: bool = setting(False, FLAG, "Shrink each tumor in its own head, and report the sensitivity at each size.")
    split: str = setting("auto", SPLIT, "Which split to score; auto means test. With no dataset_dir, the run's own.")
    reference_dir: Path | None = setting(
        None, PATH.optional, "The model's training images, for the audit. Unset: its run's fingerprints."
    )
    reference_split: str = setting("auto", SPLIT, "Which of them to search; auto means all but the files under test.")


class CalibrateSettings(_Running, _Masks):
    """Fit a model's calibration again on a labelled sample from a new site, and write the new checkpoint."""

    dataset_dir: Path | None = setting(None, PATH.optional, "Class folders, a table or a list of ten patients or more.")
    split: str = setting("auto", SPLIT, "Which split to fit on; auto means validation.")
    scans_only: bool = setting(False, FLAG, "Fit only the rule for scans, and leave the slices' calibration as it is.")
    types_only: bool = setting(
        False, FLAG, "Fit only the confidence in a type. Label a tumor of any other type `other`."
    )
    target_error: float | None = setting(
        None, number(0, 1).optional, "The error rate allowed among answers with no flag. Unset: the checkpoint's."
    )


class TrainSettings(_Running, _Masks):
    """Train a classifier. The defaults are the paper's recipe."""

    dataset_dir: Path | None = setting(
        None, PATH.optional, "Class folders, a download, a table or a JSON list. Unset: BRISC2025, from Kaggle."
    )
    split: str = setting("train", SPLIT, "Which split to train on; all pools them and splits anew.")
    resume: bool = setting(False, FLAG, "Continue the run in output_dir, or extend it to more epochs.")
    checkpoint: Path | list[Path] | str | None = setting(
        None,
        ranges.CHECKPOINTS,
        "Fine-tune this model.pt, run folder, `fusion` or `shipped`. Its network, preprocessing and recipe stay.",
    )
    head_only: bool = setting(False, FLAG, "When fine-tuning, train only the head.")
    classes: str = setting(
        "auto", one_of("auto", "own"), "When fine-tuning, own drops the model's classes that the data lacks."
    )
    folds: int | str | None = setting(
        None, ranges.FOLDS, "Cross-validate: a number of folds by patient, or a column to leave out value by value."
    )
    architecture: str = setting(
        "fusion",
        ranges.ARCHITECTURE,
        "fusion, fusion_cnn_only, swin_t, any timm model, or two to fuse: convnext_tiny+swin_t.",
    )
    pretrained: bool | Path = setting(
        True,
        ranges.PRETRAINED,
        "true for ImageNet weights from the Hugging Face hub, a folder that holds them, or false.",
    )
    image_size: int = setting(224, whole(64, 1024, step=16), "The side of the square that slices are resized to.")
    epochs: int = setting(50, whole(1, 100_000), "Passes over the training split.")
    patience: int = setting(0, whole(0, 100_000), "Stop this many epochs after the best one; 0 never stops early.")
    val_interval: int = setting(1, whole(1, 100_000), "Validate and save every so many epochs, and after the last.")
    batch_size: int = setting(16, whole(1, 65_536), "Slices in each step, for each process.")
    learning_rate: float = setting(1e-4, number(1e-12, 1e6), "AdamW's starting learning rate.")
    weight_decay: float = setting(1e-2, number(0, 10), "AdamW's weight decay.")
    balance_classes: bool = setting(False, FLAG, "Weight the loss so that every class counts equally.")
    absent_class: str = setting(
        "auto", TEXT, "The class that means there is nothing to find; auto means no_tumor, none or negative."
    )
    use_masks: bool = setting(
        False, FLAG, "Read the masks, for a loss that uses them, as locate.yaml's does.", "overlay"
    )
    two_maps: bool = setting(
        False, FLAG, "Outline both the whole lesion and its core, which mask_labels names.", "overlay"
    )
    seed: int = setting(43, SEED, "Seeds the new weights, the order of slices and the augmentation.")
    split_seed: int = setting(43, SEED, "Seeds the splits. Runs to be compared or ensembled share it.")
    split_by: str = setting(
        "patient", one_of("patient", "image"), "Keep each patient, or only each image and its copies, in one split."
    )
    validation_fraction: float = setting(0.1, number(0.001, 0.5), "The share that chooses the epoch and calibrates.")
    test_fraction: float = setting(0.0, number(0, 0.5), "The share held out for `evaluate --split test`.")
    select_by: str = setting("accuracy", one_of("accuracy", "nll", "dice", "last"), "What chooses the best epoch.")
    mirror_average: bool = setting("auto", FLAG.or_auto, "Average each slice with its mirror image; auto means false.")
    temperature_scaling: bool = setting("auto", FLAG.or_auto, "Fit a temperature on validation; auto means false.")
    target_error: float = setting(
        "auto", number(0, 1).or_auto, "The error rate allowed among validation slices with no flag; auto means 0.01."
    )
    half_precision: bool = setting(False, FLAG, "Store model.pt's weights in half precision.")
    data_name: str = setting(
        "", ranges.PROSE, "What to call the training data in a report's methods, such as BRISC2025."
    )
    note: str = setting("", ranges.PROSE, "A sentence for this model's reports and model card.")
    precision: str = setting(
        "auto", ranges.PRECISION, "The precision of training; auto is bfloat16 on a GPU that has it."
    )
    attention: str = setting(
        "auto",
        one_of("auto", "exact", "sampled"),
        "sampled takes the fusion's attention at 14 x 14 places of each scale; auto does so on a CPU.",
    )
    compile: bool = setting(False, FLAG, "Compile the network with torch.compile.")
    num_workers: int = setting("auto", whole(0, 256).or_auto, "Processes that augment; auto means none on a CPU.")
    watch: Mapping[str, Path] | None = setting(
        None,
        ranges.NAMED_PATHS,
        "Other sites' labelled sets, as NAME=DIR, to score at each validation.",
    )

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        """The paper's settings open the config, and the others follow its wiring."""
        own = super().declared()
        rest = {name: one for name, one in own.items() if name not in _PAPERS}
        below = {name: replace(one, place="below") for name, one in rest.items() if one.place == "top"}
        return {name: own[name] for name in _PAPERS} | rest | below


class AuditSettings(_Page, _Labels):
    """Find leaks from training to test data, and duplicates, conflicting labels and unreadable files."""

    dataset_dir: Path | None = setting(
        None, PATH.optional, "Any folder, table or JSON list. Unset: BT-MRI against BRISC2025, both from Kaggle."
    )
    split: str = setting("auto", SPLIT, "Which split to use; auto means test with a reference, and all without.")
    reference_dir: Path | None = setting(None, PATH.optional, "The set to search. Unset: the rest of dataset_dir.")
    reference_split: str = setting("train", SPLIT, "Which split of the reference to search.")


class CompareSettings(DeviceSettings, _Page, _Shifts):
    """Train several networks or recipes with several seeds, and compare them. Takes training's settings too."""

    dataset_dir: Path | None = setting(None, PATH.optional, "The set to train on. Unset: BRISC2025, from Kaggle.")
    test_dir: list[Path] | None = setting(
        None,
        several(PATH).optional,
        "One or more sets to test on. Unset: what test_fraction holds out, or else BT-MRI.",
    )
    test_split: str = setting("auto", SPLIT, "Which split of test_dir to use; auto means test.")
    architectures: list[str] | None = setting(
        None,
        several(ranges.ARCHITECTURE).optional,
        "A column for each. Unset: fusion, resnet50 and swin_t, or with overlays only train.yaml's.",
    )
    overlays: Mapping[str, Path] | None = setting(
        None, ranges.NAMED_PATHS, "A further column for each, as FILE or NAME=FILE, laid over the first architecture."
    )
    seeds: list[int] = setting((43, 356, 433), several(SEED), "One run of each column for each of these.")
    overlay: Path | None = setting(None, PATH.optional, "A config to lay over train.yaml in every run.")


class ReportSettings(_SplitPage, _Masks):
    """Make metrics and a report from any model's predictions or masks, or compare several."""

    predictions: list[Path] | None = setting(
        None,
        several(PATH).optional,
        "One or more tables with a label, and p_CLASS or logit_CLASS for each class.",
    )
    validation: list[Path] | None = setting(
        None,
        several(PATH).optional,
        "For each, the same model's table of other slices, to fit a temperature on.",
    )
    masks: list[Path] | None = setting(None, several(PATH).optional, "A folder or a table of masks for each tool.")
    reference: Path | None = setting(None, PATH.optional, "A folder or a table of the true masks.")
    tool_labels: Mapping[str, str] | None = setting(
        None,
        replace(ranges.CLASS_MAP, expected='pairs such as "nnunet=2 3,other=core"'),
        'mask_labels for single tools, such as "nnunet=2 3,other=core".',
    )
    split: str = setting("auto", SPLIT, "Which split of a table of masks to use; auto means all.")
    note: str = setting("", ranges.PROSE, "A sentence for the top of the report.")


class PackageSettings(_Model):
    """Turn a checkpoint into a bundle folder and zip in the model zoo's shape."""

    metrics: Path | None = setting(None, PATH.optional, "The metrics.json of its evaluation, for the model card.")
    authors: str = setting("", ranges.PROSE, "Who made the model, for metadata.json.")
    model_version: str = setting("0.1.0", matching(r"\d+\.\d+\.\d+", "a version such as 1.0.0"), "Its version there.")
    weights_url: str | None = setting(
        None,
        matching(r"(https?|file)://\S+", "the address of a folder, starting with https://").optional,
        "Where you will publish the bundle's models/, for large_files.yml.",
    )
