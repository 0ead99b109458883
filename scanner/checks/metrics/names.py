"""The names of the per-row metrics that a check can require. Imports no torch."""

# Each metric, with the prefix of the tensors that a reference has if it can compute the metric.
METRIC_PARAM_PREFIXES = {
    "recon_error": "denoisers",  # of the `clip` latent
    "image_denoiser_error": "image_picture",  # of the other latents; not available to `Check.fit`
    "predicted_class": "zero_shot",
    "class_probability": "zero_shot",
    "mcm": "zero_shot",
    "negative_score": "zero_shot.nouns",
    "label_margin": "zero_shot",
    "label_log_ratio": "label_model",  # not available to `Check.fit`
}
