"""Tengine's operator numbers, and the layout of each one's parameters."""

NAMES = """
    Accuracy BatchNorm BilinearResize Concat Const Convolution Deconvolution DetectionOutput Dropout Eltwise
    Flatten FullyConnected Input LRN Normalize Permute Pooling PReLU PriorBox Region
    ReLU ReLU6 Reorg Reshape ROIPooling RPN Scale Slice Softmax Split
    DetectionPostProcess Gemm Generic Logistic LSTM RNN Tanh Sigmoid Squeeze FusedBNScaleReLU
    Pad StridedSlice ArgMax ArgMin TopKV2 Reduction Max Min GRU AddN
    SwapAxis Upsample SpaceToBatchND BatchToSpaceND Resize ShuffleChannel Crop ROIAlign PSROIPooling Unary
    ExpandDims Bias Noop Threshold HardSigmoid Embed InstanceNorm MVN AbsVal Cast
    HardSwish Interp Selu Elu BroadMul Logical Gather Transpose Comparison SpaceToDepth
    DepthToSpace Reverse SparseToDense Ceil SquaredDifference Round ZerosLike Clip Unsqueeze ReduceL2
    Mean MatMul Expand Scatter Shape Where Tile Mish L2Pool LogSoftmax
    ReLU1 L2Normalization Softplus Reciprocal Unused SpatialTransformer Gelu LayerNorm
""".split()  # noqa: SIM905 (ten to a line, so that a name's number can be read off)

# Each field takes four bytes and is an integer, unless marked: f a float, b a one-byte flag, I and F the offset of a
# vector of integers or floats. `a,b:b` are two flags in one field. `=n` marks a field that older files end before.
PARAMETERS = {
    "ArgMax": "axis keepdim",
    "ArgMin": "axis keepdim",
    "BatchNorm": "rescale:f eps:f caffe_flavor",
    "Clip": "max:f min:f",
    "Comparison": "type",
    "Concat": "axis",
    "Convolution": "kernel_h kernel_w stride_h stride_w dilation_h dilation_w inputs outputs group activation "
    "top left bottom right",
    "Crop": "num_args offset_c offset_h offset_w crop_h crop_w center_crop:b axis is_mxnet",
    "Deconvolution": "outputs kernel_h kernel_w stride_h stride_w left top right bottom dilation_h dilation_w group "
    "activation extra_h=0 extra_w=0",
    "DepthToSpace": "block",
    "DetectionOutput": "classes keep_top_k nms_top_k confidence:f overlap:f",
    "DetectionPostProcess": "most classes_per_box confidence:f overlap:f classes scales:F",
    "Eltwise": "type caffe_flavor shift:f=0 power:f=1 scale:f=1",
    "Elu": "alpha:f",
    "Expand": "shape:I",
    "ExpandDims": "axis",
    "Flatten": "axis end_axis",
    "Gather": "axis count is_onnx:b=1",
    "Gemm": "alpha:f beta:f transpose_a transpose_b",
    "HardSigmoid": "alpha:f beta:f",
    "InstanceNorm": "eps:f",
    "Interp": "type scale_w:f scale_h:f width height",
    "LayerNorm": "eps:f",
    "Logical": "type",
    "LogSoftmax": "axis",
    "LRN": "size alpha:f beta:f region k:f",
    "MVN": "across_channels normalize_variance eps:f",
    "Normalize": "across_spatial channel_shared",
    "Pad": "before_0 after_0 before_1 after_1 before_2 after_2 before_3 after_3 mode value:f",
    "Permute": "flag axis_0 axis_1 axis_2 axis_3",
    "Pooling": "method kernel_h kernel_w stride_h stride_w global flavor top left bottom right",
    "PriorBox": "min_sizes:F max_sizes:F variances:F ratios:F flip clip image_size image_h image_w step_w:f step_h:f "
    "offset:f",
    "ReduceL2": "axis keepdim",
    "Reduction": "axis_0 axis_1 axis_2 axis_3 type keepdim",
    "Region": "classes side boxes coords",
    "ReLU": "slope:f",
    "Reorg": "stride",
    "Reshape": "is_mxnet reverse shape:I is_onnx=1",
    "Resize": "scale_h:f scale_w:f type=0",
    "ROIPooling": "height width scale:f",
    "RPN": "ratios:F scales:F stride base_size min_size before_nms after_nms overlap:f",
    "Selu": "alpha:f gain:f",
    "ShuffleChannel": "group",
    "Slice": "axis points:I begins:I sizes:I is_caffe is_mxnet=0 is_onnx=0 begin=0 end=0 step=1",
    "Softmax": "axis",
    "SpaceToDepth": "block",
    "Split": "axis count is_caffe,is_onnx:b sizes:I",
    "Squeeze": "axis_0 axis_1 axis_2 axis_3",
    "StridedSlice": "begin_0 end_0 step_0 begin_1 end_1 step_1 begin_2 end_2 step_2 begin_3 end_3 step_3",
    "SwapAxis": "axis_0 axis_1",
    "Threshold": "threshold:f",
    "Transpose": "axes:I",
    "Unary": "type",
    "Unsqueeze": "axes:I",
    "Upsample": "scale:f",
}
