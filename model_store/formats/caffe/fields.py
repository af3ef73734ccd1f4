"""Forks added settings to the layers' blocks. Those that no lowering knows are skipped, and the user is told."""

from collections.abc import Sequence

from model_store.formats.caffe.net import DATA_LAYERS, Layer

_READ = """
    across_channels across_spatial alpha aspect_ratio axis background_label_id base base_size beta bias_term bn_mode
    ceil_mode channel_shared clip code_type coeff concat_dim confidence_threshold data_filler dilation dropout_ratio
    end_axis eps expose_hidden feat_stride flip global_pooling group group_size height hole hole_h hole_w img_h img_size
    img_w input_dim k keep_top_k kernel_h kernel_size kernel_w local_size max max_size min min_size negative_slope
    nms_param nms_thresh norm_region normalize_variance num channels num_axes num_classes num_output offset operation
    order out_max_val output_dim pad pad_beg pad_end pad_h pad_out_h pad_out_w pad_w pool pooled_h pooled_w
    post_nms_topn power pre_nms_topn pyramid_height ratio round_mode sample_weights_test scale scale_h scale_train
    scale_w shape share_location shift shrink_factor slice_dim slice_point spatial_scale step step_h step_w stride
    stride_h stride_w threshold tiles top_k torch_pooling transpose upsample_h upsample_w use_global_stats variance
    variance_encoded_in_target width zoom_factor
"""
_WITHOUT_EFFECT = """
    bias_filler blobs_lr cudnn_math_override debug_info engine filler force_nd_im2col frozen momentum
    moving_average_fraction name save_file save_output_param scale_filler shift_filler slope_filler stable_prod_grad
    visualize visualize_threshold weight_decay weight_filler
"""
_KNOWN = {*_READ.split(), *_WITHOUT_EFFECT.split()}


def unknown_fields(layers: Sequence[Layer]) -> list[str]:
    """As `block.field`."""
    return sorted(
        {
            f"{block}.{name}"
            for layer in layers
            if layer.type not in DATA_LAYERS
            for block in layer.message.fields
            if block.endswith("_param") and block != "transform_param"
            for name in layer.message.message(block).fields
            if name not in _KNOWN
        }
    )
