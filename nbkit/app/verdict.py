"""Says in plain words how good a model is, beside doing nothing. The command line says it too."""

from __future__ import annotations

import math
from collections.abc import Mapping

from nbkit.app.storage import Json
from nbkit.images.units.units import Units
from nbkit.run.scores import caveats, written
from nbkit.run.scoring.improvement import has_objects, is_better_than_nothing

SCRIBBLES = 0.5
"""Masks with labels on less than this share of their pixels say little of whole images."""
NEARLY_ALL, MOST, FEW_OBJECTS = 0.9, 0.7, 20
"""The F1 from which a model finds nearly all objects, or most. Fewer objects prove little."""
OF_MASKS = "Overlap (IoU)", "Dice", "IoU by guessing", "Dice by guessing"
OF_LABELS = "Images", "Found (recall)", "Right when named (precision)"


def headline(task: str | None, scores: Mapping[str, float]) -> tuple[bool | None, str]:
    """Return whether a model is good, or None if only its user can tell, and a sentence on that."""
    better = is_better_than_nothing(scores)
    if has_objects(scores):
        return _headline_of_objects(scores)
    if "noise_correlation" in scores:
        return False, "The model cannot remove the noise of these images."
    if task == "autoencode":
        return False, "A redrawn image is never better than the original."
    if better is None and "iou" in scores:
        return None, "The model cannot be scored on every class."
    if better is None and "baseline_accuracy" in scores:
        return None, "Too few images were scored to tell the model from guessing."
    if better is None:
        return False, "There is nothing to compare this model with."
    if "baseline_accuracy" in scores:
        return better, f"The model is {'better' if better else 'no better'} than guessing."
    if not better:
        return False, "The model is no better than doing nothing."
    if "relative_error" in scores:  # Fine detail would score as noise does.
        return None, "The model removes grain, but only you can tell if that is noise."
    if scores.get("labelled", 1) < SCRIBBLES:
        return None, "The model fits your scribbles, but only you can judge the rest."
    return True, "The model is better than doing nothing."


def _headline_of_objects(scores: Mapping[str, float]) -> tuple[bool | None, str]:
    if math.isnan(scores["recall"]):
        return None, "The model cannot be scored, as no object is labelled where it is tested."
    if scores["f1"] < MOST:
        return False, "The model gets too many objects wrong to count them."
    if scores["f1"] < NEARLY_ALL:
        return None, "The model finds most objects, but check its outlines before you count."
    if scores.get("true_objects", FEW_OBJECTS) < FEW_OBJECTS:
        return None, "The model finds nearly all objects, but it was tested on only a few."
    return True, "The model finds nearly all objects."


def advice(scores: Mapping[str, float]) -> list[str]:
    """Return what to try, if the model is no better than doing nothing or misses many objects."""
    if has_objects(scores):
        text = "Longer training or more labels may help. Check that every object is labelled."
        return [text] * (scores["f1"] < NEARLY_ALL)
    if "noise_correlation" in scores:
        return ["Use the camera's raw images, or partner images."]
    text = "Keep your originals. Longer training, more images or another task may help."
    if "iou" in scores:
        text = "Longer training or more labels may help. Check that the masks fit their images."
    if "baseline_accuracy" in scores:
        text = "Longer training or more images may help. Check that each is in the right folder."
    return [text] if is_better_than_nothing(scores) is False else []


def pending(step: int) -> Json:
    """Return what stands in the place of a verdict, above pictures that have not been scored."""
    text = f"These pictures are from about step {step:,}."
    return _said(None, "The model is judged when training stops.", text)


def unscored() -> Json:
    text = "Compare some results with their originals."
    return _said(None, "This saved model was not scored here.", text)


def of_strokes() -> Json:
    text = "It learnt from strokes alone, with nothing to test it on. Look at some of its results."
    return _said(None, "Only you can judge this model.", text)


def _said(good: bool | None, sentence: str, text: str) -> Json:
    return {"good": good, "headline": sentence, "text": text, "table": [], "columns": OF_MASKS}


def of(
    task: str | None,
    scores: Mapping[str, float],
    held_out: bool,
    step: int = 0,
    end: int | None = None,
    on_windows: bool = False,
    targets: Units | None = None,
) -> Json | None:
    """Return whether the scores are `good`, a `headline`, a `text` and any `table` of classes.

    They are of the weights at `step`. Before the `end` of its training, a model has not failed.
    `targets` has the colours of the classes.
    """
    if not held_out and scores.get("labelled", 1) < SCRIBBLES and "iou" in scores:
        text = (
            f"It fits {scores['accuracy']:.0%} of the labelled pixels, but those are what it "
            "learnt from. Nothing was kept back to test it on, so look at the rest."
        )
        return _said(None, "Only you can judge this model.", text)
    table = list[Json]()
    columns: tuple[str, ...] = OF_MASKS
    if has_objects(scores):
        text = _of_objects(scores)
    elif "iou" in scores:
        text, table = _of_classes(scores, targets)
    elif "relative_error" in scores:
        text = _of_noise(scores)
    elif "psnr" in scores:
        text = _of_images(task, scores)
    elif "accuracy" in scores:
        (text, table), columns = of_labels(scores), OF_LABELS
        on_windows = False
    else:
        return None
    where = "on images that the model did not train on"
    if not held_out:
        where = "on the training images, as none could be kept back, so it is too kind"
    (good, sentence), tips = headline(task, scores), advice(scores)
    can_improve = task != "autoencode" and "noise_correlation" not in scores
    if end and step < end and good is False and can_improve:
        good, tips = None, ["Let it finish training before you use its results."]
        sentence = f"The model is not ready, with {100 * step // end}% of its training done."
    limits = caveats(scores, on_windows=on_windows)
    text = " ".join([text, f"This was measured {where}.", *limits, *tips])
    return _said(good, sentence, text) | {"table": table, "columns": columns}


def _of_images(task: str | None, scores: Mapping[str, float]) -> str:
    if task == "autoencode":
        return f"The copies match the originals to {scores['psnr']:.1f} dB. Over 40 looks alike."
    plain = "plain enlarging" if task == "upscale" else "the images as they were"
    others = {plain: scores.get("baseline_psnr"), "a blank image": scores.get("blank_psnr")}
    known = {name: score for name, score in others.items() if score is not None}
    test = {"denoise": "With noise added as a test, its", "upscale": "On shrunk copies, its"}
    text = f"{test.get(task or '', 'Its')} results score {scores['psnr']:.1f} dB"
    if not known:
        return f"{text}. Higher is better."
    name = max(known, key=known.__getitem__)
    return f"{text}, and {name} {known[name]:.1f} dB. Higher is better."


def _of_objects(scores: Mapping[str, float]) -> str:
    if math.isnan(scores["recall"]):
        return "Label some objects in more of the images."
    if math.isnan(scores["precision"]):
        return "It finds no objects."
    count = f"{scores['true_objects']:,.0f} " if "true_objects" in scores else ""
    text = (
        f"It finds {scores['recall']:.0%} of your {count}objects, and {scores['precision']:.0%} of "
        f"what it finds is right. That is an F1 of {scores['f1']:.2f}, where 1 is perfect."
    )
    if scores["f1"]:
        text += f" Where it is right, its outline overlaps yours by {scores['mean_iou']:.0%}."
    return text


def _of_noise(scores: Mapping[str, float]) -> str:
    if "noise_correlation" in scores:
        return "It keeps that noise as detail."
    if not is_better_than_nothing(scores):
        return (
            "It finds hardly any noise to remove. The images may be clean already, or their noise "
            "may be in long streaks or large blotches, which it cannot tell from detail."
        )
    amount = f" of {scores['removed']:.1%} of the images' range" if "removed" in scores else ""
    return (
        f"It removes grain{amount}. With no clean images there is no score. If what was removed "
        "shows edges or texture, detail is lost, and the images may be clean already. If they are "
        "still grainy afterwards, their noise is of a kind that needs partner images."
    )


def of_labels(scores: Mapping[str, float]) -> tuple[str, list[Json]]:
    """Return a text on a classifier of whole images, and a row of `OF_LABELS` for each class."""
    names = [key.removeprefix("count/") for key in scores if key.startswith("count/")]
    table = [
        {
            "name": name,
            "scores": [
                f"{scores[f'count/{name}']:,.0f}",
                *(written(scores[f"{key}/{name}"], ".0%") for key in ("recall", "precision")),
            ],
        }
        for name in names
    ]
    text = f"It names the right class for {scores['accuracy']:.0%} of the images."
    if names:
        text += f" Always guessing the commonest class gives {scores['baseline_accuracy']:.0%}."
    if missed := [name for name in names if scores[f"recall/{name}"] < 0.1]:
        text += f" It has not learnt the class {' or '.join(missed[:5])}."
    return text, table


def _of_classes(scores: Mapping[str, float], targets: Units | None) -> tuple[str, list[Json]]:
    names = [key.removeprefix("iou/") for key in scores if key.startswith("iou/")]
    colours = dict(zip(names, targets.class_colours if targets else (), strict=False))
    table = [
        {
            "name": name,
            "colour": "#" + colours[name].tobytes().hex() if name in colours else None,
            "scores": [
                written(scores[f"{key}/{name}"], ".0%")
                for key in ("iou", "dice", "baseline_iou", "baseline_dice")
            ],
        }
        for name in names
    ]
    text = (
        f"Its regions overlap yours by {scores['iou']:.0%}, as a mean over the classes. Always "
        f"guessing the commonest class gives {scores['baseline_iou']:.0%}."
    )
    if math.isnan(scores["iou"]):
        text = "To test a class, label it in at least two separate images."
    if missed := [name for name in names if scores[f"iou/{name}"] < 0.1]:
        text += f" It has not learnt class {' or '.join(missed[:5])}."
    return text, table
