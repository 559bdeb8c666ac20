"""The command line and the page name flags and fields, and never Python."""

import argparse
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from nbkit.app import rewording, words
from nbkit.cli import export, flags, main, restore, train
from nbkit.painting import javascript
from tests.support import small
from tests.support.cells import cells, photon_counts
from tests.support.files import write
from tests.support.messages import ROOT, messages_in
from tests.support.workspace import settled

PYTHON = re.compile(
    r"\w=|\bnk\.|`|[a-z]\(|\b[a-z]+_[a-z_]+\b(?!\.[a-z])|\b(True|False)\b|(?<!“)\bNone\b(?! of|:)"
    r"|\b(Crops|Dataset|ImageSet|predict)\b|\b[rR]un\.(?!nbkit)\w|\boptimizer\.\w|\bpreset:"
)
REACHED = (
    "(?!__init__|nn/|functional/|graph/|optim/|cluster/|panels/|plots/|experiments/(?!forks)|base/(?!files)"
    "|interop/(?!bioimageio)|backend/(?!choose|cpu/__|cuda/(__|launcher|probe))"
    "|batches/(datasets|loading|arrays|as_batches|batches|crops|layout|prepro|rand_crop)"
    "|images/sets/image_set|inference/one_image|app/(rewording|words)|cli/(flags|different_run)"
    "|run/(own_code|engine/(?!memory)|control/(?!loop)|state/(edits|logged)|io/(script|defin|event)"
    "|run.py|recipe|task|monitor|user_metrics|reporting/report))"
)
"""All modules but those that check a user's own model, data or calls, and the rewording's own."""
ONLY_IN_PYTHON = (
    "must be True,|get_images takes|an ImageSet has|must be a torch|the Dataset('s samples| is)"
    "|state_dict|call evaluate|no predictions to show|^model= is for|^open that run|None to erase"
    "|cannot be painted on, as"
    "|=True scales|reaches above 1|^preset: 2= is for|chooses its best step by"
)
"""Messages about arguments that neither passes."""
NOT_ON_THE_PAGE = (
    "needs a working GPU|'per-image' is for|needs masks as targets=|blank= is for|model_size="
    "|needs targets=|has three sides|probabilities=True|holds any of classes=|another --port"
)
"""Messages about choices that the page makes itself, or checks first."""


def flags_of(*commands):
    parsers = [argparse.ArgumentParser() for _ in commands]
    for command, parser in zip(commands, parsers, strict=True):
        command.add_arguments(parser)
    return set().union(*map(flags.flags_of, parsers))


def assert_none(found):
    listed = "\n".join(f"{name}: {text}" for name, text in found)
    assert not listed, f"Reword these, or if no user can reach them, say so above:\n{listed}"


@pytest.fixture(scope="module")
def messages():
    found = [pair for pair in messages_in(REACHED) if not re.search(ONLY_IN_PYTHON, pair[1])]
    assert sum(bool(PYTHON.search(text)) for _, text in found) > 80
    return found


def test_no_message_in_the_source_has_python_on_the_command_line(messages):
    every = flags_of(train, restore, export)
    said = ((name, flags.with_flags(text, every)) for name, text in messages if name[:4] != "app/")
    assert_none(pair for pair in said if PYTHON.search(pair[1]))


def test_no_reason_has_python_in_a_list_of_files(messages):
    every = flags_of(train, restore)
    reasons = ((name, text) for name, text in messages if re.match("it |its ", text))
    listed = [(name, f"Could not read a.tif ({text}); b.tif ({text}).") for name, text in reasons]
    assert len(listed) > 20
    for reword in words.plain, lambda text: flags.with_flags(text, every):
        said = [(name, reword(text)) for name, text in listed]
        assert_none(pair for pair in said if PYTHON.search(pair[1]) or "b.tif (" not in pair[1])
        assert_none(pair for pair in said if pair[1].count("(") != pair[1].count(")"))


def test_a_rate_of_zero_is_reported_without_the_optimizers_code(command, capsys):
    assert main(f"{command} --learning-rate 0".split()) == 0
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "rate is zero" in line]
    assert not PYTHON.search(warning)


@pytest.mark.parametrize("command", [train, restore, export])
def test_a_command_advises_only_its_own_flags(messages, command):
    own = flags_of(command)
    for name, text in messages:
        added = set(re.findall(r"--[\w-]+", flags.with_flags(text, own))) - own
        assert not added - set(re.findall(r"--[\w-]+", text)), name


@pytest.mark.parametrize("fields", [(), ("ignore", "blank", "classes")])
def test_no_message_in_the_source_has_python_or_an_unknown_field_on_the_page(messages, fields):
    reached = [m for m in messages if m[0][:4] != "cli/" and not re.search(NOT_ON_THE_PAGE, m[1])]
    said = [(name, words.plain(text, fields)) for name, text in reached]
    assert_none(pair for pair in said if PYTHON.search(pair[1]) or " --" in pair[1])
    page = "".join(path.read_text() for path in ROOT.glob("app/*.[hj]*"))
    page += str(words.TASKS) + javascript()
    named = {label for _, text in said for label in re.findall("“([A-Z][^”]+)”", text)}
    assert ("Unlabelled pixels" in named) == bool(fields)
    assert [label for label in named if label not in page] == []


def test_every_phrase_has_its_message():
    texts = [text for name, text in messages_in("(?!app/(rewording|words)|cli/flags)")]
    texts += [re.sub(r"^\w+: ", "", text) for text in texts]
    for pattern, _ in rewording.PHRASES + words.PHRASES + flags.PHRASES:
        assert any(re.search(pattern, text) for text in texts), pattern


@pytest.mark.parametrize(
    ("message", "with_flags", "on_the_page"),
    [
        (
            "It is odd. Use the task 'segment', or pass ignore='#ffffff', or classes=[0, 1].",
            "It is odd. Use --task segment, or give --ignore '#ffffff', or --classes 0 1.",
            "It is odd. Use “Mark regions”.",
        ),
        (
            "Odd. If they are masks, read them with target_mode='labels', or save them again.",
            "Odd. If they are masks, save them again.",
            "Odd. If they are masks, save them again.",
        ),
        (
            "Left out a (odd: pass axes='ZYX', or mode='L'); b (cut). `.skipped` lists them all.",
            "Left out a (odd: give --axes ZYX, or --mode L); b (cut).",
            "Left out a (odd: give the axes ZYX); b (cut).",
        ),
    ],
)
def test_advice_that_cannot_be_followed_is_left_out(message, with_flags, on_the_page):
    assert flags.with_flags(message, flags_of(train)) == with_flags
    assert words.plain(message) == on_the_page


@pytest.mark.parametrize(
    "name", ["size=3.tif", "a/mode=x/b.png", "nk.tif", "run.nbkit", "Copy(1).tif", "a`b.tif"]
)
def test_a_files_name_is_not_taken_for_python(name):
    message = f"No images in 'pairs'. Could not read {name} (it is cut short); {name} (empty)."
    assert flags.with_flags(message, flags_of(train)) == words.plain(message) == message


@pytest.fixture
def command():
    for index, (image, mask) in enumerate(zip(*cells(3, 24), strict=True)):
        write(f"images/{index}.tif", photon_counts(image, 50)), write(f"masks/{index}.png", mask)
        write(f"others/{index}.tif", photon_counts(image[::-1], 50))
    Path("empty").mkdir()
    return "train images --task denoise --steps 2 --size 8 --directory run"


def refused(command, capsys):
    capsys.readouterr()
    assert main(shlex.split(command)) == 1
    said = capsys.readouterr().err.replace(str(Path.cwd()), "")
    assert not PYTHON.search(said)
    return said


def test_a_directory_of_another_run_names_the_flags_that_differ(command, capsys):
    assert main(command.split()) == 0
    assert "The progress bar's are of crops" in capsys.readouterr().out
    for change, cause in {
        "--steps 3": "--steps was 2",
        "--size 12 --seed 4": "--seed was 0; --size was 8",
        "--learning-rate 0.1": "--learning-rate was 0.002",
        "--batch-size 2": "--batch-size was 8",
        "--noise 0.1": "--noise was not given",
        "--precision bf16": "--precision was fp32",
        "--task upscale": "--task was another",
        "--mode RGB": "--mode was another",
        "--axes YX": "--axes was another",
    }.items():
        assert f"different run: {cause}. Nothing" in refused(f"{command} {change}", capsys)
    said = refused(command.replace("images", "others"), capsys)
    assert "the training images differ (changed: " in said


def test_a_wrong_value_is_refused_by_its_flag(command, capsys):
    for change, said in {
        "--size 0": "--size must be at least 1",
        "--batch-size 0": "--batch-size must be at least 1",
        "--learning-rate -1": "--learning-rate must be at least 0",
        "--seed -1": "--seed must be at least 0",
        "--mode x": "--mode cannot be 'x'",
        "--device x": "--device cannot be 'x'",
        "--axes QQ": "--axes must have a letter",
        "--classes 1": "--classes is for --task segment",
        "--task upscale --scale 1": "--scale must be at least 2",
        "--task upscale --scale 50": "at --scale 50 is larger",
        "--task segment": "paint them: run nbkit dashboard images and choose “Mark regions”",
    }.items():
        assert said in refused(f"{command} {change}", capsys)
    small.run().save("a.nbkit")
    assert refused("restore a.nbkit empty out", capsys).endswith("TIFF or WebP files.\n")
    assert "OUTPUT must be a folder" in refused("restore a.nbkit images a.nbkit", capsys)


def test_the_field_for_axes_is_there_when_a_result_asks_for_them(opened):
    tags = {"imagej": True, "metadata": {"axes": "CYX"}}
    write("images/a.tif", np.ones((2, 20, 20), np.uint16), **tags)
    small.run().save("colour.nbkit")
    (workspace := opened()).apply("images", "colour.nbkit")
    shown = settled(workspace)
    assert shown["results"][0]["problem"].endswith("To give axes, open that folder in step 1.")
    assert shown["images"]["asks_axes"]
