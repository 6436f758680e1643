/* Ops that only CUDA has, by the definitions that their other rules use. */
#include "kinds.h"

static const onnx_entry table[] = {
    {"cudnn_batch_norm", AS_BATCHED},
    {"cudnn_batch_norm_backward", AS_BATCHED},
    {"_fused_rms_norm_backward", AS_DIFFERENTIATED},
    {"cudnn_convolution", AS_BATCHED},
    {"cudnn_convolution_transpose", AS_BATCHED},
    {"cudnn_convolution_relu", AS_BATCHED},
    {"cudnn_convolution_add_relu", AS_BATCHED},
    {"_conv_depthwise2d", AS_BATCHED},
    {"conv_depthwise3d", AS_BATCHED},
    {"cudnn_grid_sampler", AS_BATCHED},
    {"_thnn_fused_lstm_cell", AS_BATCHED},
    {"_thnn_fused_lstm_cell_backward_impl", AS_BATCHED},
    {"_thnn_fused_gru_cell", AS_BATCHED},
    {"_thnn_fused_gru_cell_backward", AS_BATCHED},
    {"_cudnn_rnn", AS_BATCHED},
    {"_cudnn_rnn_backward", AS_BATCHED},
    {"_masked_scale", AS_BATCHED},
};
ONNX_RULES(table);
