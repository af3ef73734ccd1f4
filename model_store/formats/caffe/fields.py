"""Settings that forks added to the layers' blocks, and that no lowering reads."""

from collections.abc import Iterator, Sequence

from model_store.formats.caffe.net import DATA_LAYERS, Layer

_WINDOW = "kernel_size kernel_h kernel_w stride stride_h stride_w pad pad_h pad_w"
_READ = {
    "argmax": "axis out_max_val top_k",
    "batch_norm": "eps use_global_stats",
    "bias": "axis num_axes",
    "bn": "bn_mode eps",
    "clip": "max min",
    "concat": "axis concat_dim",
    "convolution": f"{_WINDOW} axis bias_term dilation group hole hole_h hole_w num_output",
    "crop": "axis offset",
    "detection_output": "background_label_id code_type confidence_threshold keep_top_k nms_param num_classes "
    "share_location variance_encoded_in_target",
    "dropout": "dropout_ratio sample_weights_test scale_train",
    "dummy_data": "channels data_filler height num shape width",
    "eltwise": "coeff operation",
    "elu": "alpha",
    "embed": "bias_term input_dim num_output",
    "exp": "base scale shift",
    "flatten": "axis end_axis",
    "inner_product": "axis bias_term num_output transpose",
    "input": "shape data_filler",
    "interp": "height pad_beg pad_end shrink_factor width zoom_factor",
    "log": "base scale shift",
    "lrn": "alpha beta k local_size norm_region",
    "mvn": "across_channels eps normalize_variance",
    "norm": "across_spatial channel_shared eps",
    "parameter": "shape",
    "permute": "order",
    "pooling": f"{_WINDOW} ceil_mode global_pooling pool round_mode torch_pooling",
    "power": "power scale shift",
    "prelu": "channel_shared",
    "prior_box": "aspect_ratio clip flip img_h img_size img_w max_size min_size offset step step_h step_w variance",
    "proposal": "base_size feat_stride min_size nms_thresh post_nms_topn pre_nms_topn ratio scale",
    "psroi_pooling": "group_size output_dim spatial_scale",
    "recurrent": "expose_hidden num_output",
    "reduction": "axis coeff operation",
    "relu": "negative_slope",
    "relu6": "negative_slope",
    "reshape": "axis num_axes shape",
    "roi_pooling": "pooled_h pooled_w spatial_scale",
    "scale": "axis bias_term num_axes",
    "shuffle_channel": "group",
    "slice": "axis slice_dim slice_point",
    "softmax": "axis",
    "spp": "pool pyramid_height",
    "swish": "beta",
    "threshold": "threshold",
    "tile": "axis tiles",
    "upsample": "pad_out_h pad_out_w scale scale_h scale_w upsample_h upsample_w",
}
_WITHOUT_EFFECT = {
    *("bias_filler", "blobs_lr", "cudnn_math_override", "debug_info", "engine", "filler", "force_nd_im2col", "frozen"),
    *("momentum", "moving_average_fraction", "name", "save_file", "save_output_param", "scale_filler", "shift_filler"),
    *("slope_filler", "stable_prod_grad", "visualize", "visualize_threshold", "weight_decay", "weight_filler"),
}
# Each with the words for which it leaves the result alone.
_CHANGE_THE_RESULT = {
    "convolution_param.relu": ("false", "0"),
    "detection_output_param.objectness_score": (),
    "eltwise_param.fuse_relu": ("false", "0"),
    "inner_product_param.normalize": ("false", "0"),
    "interp_param.type": ("bilinear",),
    "pooling_param.avg_include_pad": ("true", "1"),
    **{f"prior_box_param.{name}": () for name in ("density", "fixed_ratio", "fixed_size", "height", "width")},
}


def _unread(layer: Layer) -> Iterator[tuple[str, str]]:
    for block in () if layer.type in DATA_LAYERS else layer.message.fields:
        if block.endswith("_param"):
            known = _WITHOUT_EFFECT.union(_READ.get(block.removesuffix("_param"), "").split())
            yield from ((block, name) for name in layer.message.message(block).fields if name not in known)


def unknown_fields(layers: Sequence[Layer]) -> list[str]:
    """As `block.field`. They are skipped, since most only tune training or speed."""
    return sorted({".".join(field) for layer in layers for field in _unread(layer)}.difference(_CHANGE_THE_RESULT))


def describe_refused_fields(layers: Sequence[Layer]) -> str | None:
    found: dict[str, str] = {}
    for layer in layers:
        for block, name in _unread(layer):
            harmless = _CHANGE_THE_RESULT.get(f"{block}.{name}")
            if harmless is not None and any(
                word.lower() not in harmless for word in layer.message.message(block).words(name)
            ):
                found.setdefault(f"{block}.{name}", layer.name)
    listing = ", ".join(f"{field} (first at {name!r})" for field, name in found.items())
    return f"unsupported settings of a fork that change the result: {listing}" if found else None
