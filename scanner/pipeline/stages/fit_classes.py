"""Adds the classes, their zero-shot prediction and the label check to a reference."""

import logging
import re
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from scanner.checks.class_names import NO_CLASS, ClassList, NotClassLabelsError, infer_classes
from scanner.checks.methods.label import LabelErrorCheck
from scanner.checks.reference.config import FitOptions
from scanner.checks.reference.store import Reference
from scanner.checks.tensors import add_prefix, to_arrays
from scanner.data.shard import Dataset
from scanner.pipeline.context import PipelineContext
from scanner.pipeline.stages.embed_prompts import embed_class_prompts
from scanner.utils.text import format_count

if TYPE_CHECKING:
    from scanner.checks.metrics.label_errors import LabelModelFit

logger = logging.getLogger(__name__)

WORD_PATTERN = re.compile(r"[^\W\d_]{2}")  # ids such as 7 and n01440764 have no word to embed
LABEL_COLUMNS = ("label", "label_name")


def add_classes(
    context: PipelineContext,
    reference: Reference,
    features: pa.Table,
    dataset: Dataset,
    options: FitOptions,
) -> Reference:
    """Fit the label check on a sample of any size. It depends on no other check of `reference`.

    Args:
        context: A context whose workers have been started with the reference's model.
        reference: The reference to extend.
        features: The sample's features.
        dataset: The source of the sample, whose metadata may name the classes.
        options: The options of the fit.

    Returns:
        A copy of `reference` with the classes, or `reference` itself if there are none.
    """
    features = features.filter(features["image_embedding"].is_valid())
    classes = _select_classes(features, dataset, options)
    if not classes.names:
        return reference

    # `use_driver_cores` configures torch only if it is already imported.
    from scanner.checks.metrics.label_errors import LabelModelFit, fit_label_model
    from scanner.checks.metrics.zero_shot import build_class_params
    from scanner.checks.reference.fitting import MAX_TRAINING_ROWS, load_batch

    class_params = {}
    if options.classes or any(map(WORD_PATTERN.search, classes.names)):
        prompts_KCD = embed_class_prompts(context, reference.model, classes.names)
        class_params = build_class_params(prompts_KCD, reference.model.logit_scale)
    labels = classes.resolve_labels(*(features[name].to_pylist() for name in LABEL_COLUMNS))
    row_indices = np.flatnonzero(np.array(labels) != NO_CLASS)
    fit = LabelModelFit()
    if len(row_indices):
        row_indices = np.random.default_rng(0).permutation(row_indices)[:MAX_TRAINING_ROWS]
        with context.executor.use_driver_cores():
            batch = load_batch(features.take(np.sort(row_indices)), classes)
            fit = fit_label_model(
                batch.modalities["image"],
                batch.labels_N,
                len(classes.names),
                class_params.get("classes"),
                is_trusted=options.trusted,
                logit_scale=reference.model.logit_scale,
            )
        _log_label_model(fit, len(row_indices), classes, has_class_file=bool(options.classes))
    params = add_prefix("label_model", fit.metric_params)
    params |= add_prefix(LabelErrorCheck.name, fit.check_params)
    if options.classes or fit.has_informative_names:
        params |= add_prefix("zero_shot", class_params)
    return replace(
        reference,
        classes=classes.names,
        class_ids=dict(classes.ids),
        check_params=to_arrays(params) | reference.check_params,
    )


def _select_classes(features: pa.Table, dataset: Dataset, options: FitOptions) -> ClassList:
    if options.classes:
        return ClassList(options.classes, options.class_ids)
    if not len(labels := features["label"].drop_null()):
        return ClassList()
    name_lists = dict.fromkeys(shard.label_names for shard in dataset.shards)
    try:
        return infer_classes(labels.to_pylist(), (name for names in name_lists for name in names))
    except NotClassLabelsError as error:
        logger.info("The labels are not treated as classes, because %s.", error)
        return ClassList()


def _log_label_model(
    fit: "LabelModelFit", row_count: int, classes: ClassList, *, has_class_file: bool
) -> None:
    labels = f"{format_count(row_count, 'label')} of {len(classes.names):,} classes"
    if fit.check_params:
        logger.info(
            f"The label check was fitted on {labels}. It agrees with {fit.agreement:.0%} of them, "
            f"and estimates that {fit.error_rate:.1%} are wrong."
        )
    else:
        logger.info(f"The images predict {fit.agreement:.0%} of the sample's {labels}.")
    if has_class_file and not fit.has_informative_names:
        logger.warning(
            "The agreement of CLIP's predictions with the labels is too close to chance, so the "
            "label check ignores the names in --classes. Unless that file has ids, a numeric label "
            "must be the zero-based line number of its class."
        )
