/* Ops that neither a rule nor the loop can run on a mapped tensor. */
#include "kinds.h"

#include "dispatch/dispatch.h"

#define SPARSE                                                                                     \
    REFUSED("a sparse tensor cannot be mapped; keep it dense, or share it between the examples")
#define SPARSE_GRADIENT REFUSED("a sparse gradient cannot be mapped; ask for a dense one")
#define NESTED REFUSED("a nested tensor cannot be mapped; pad the examples and use a mask")
#define QUANTIZED REFUSED("a quantized tensor cannot be mapped; use the fake_quantize ops")
#define PACKED REFUSED("its weights are packed into an opaque object, which cannot be mapped")
#define MKLDNN REFUSED("a tensor in oneDNN's layout cannot be mapped")
#define STORAGE                                                                                    \
    REFUSED("an example has no storage of its own; use set_ with a tensor, or as_strided")
#define SWAPS_DATA                                                                                 \
    REFUSED("a tensor cannot take over a mapped tensor's data, as in p.data = x; use copy_")
#define ACCUMULATES                                                                                \
    REFUSED("an example has no .grad of its own; use grad or vjp, or call backward outside vmap")
#define FUNCTORCH REFUSED("it belongs to torch.func's vmap, which cannot run inside this one")

static const batching_entry table[] = {
    {"item", REFUSED(HOST_READ_MESSAGE)},
    {"_local_scalar_dense", REFUSED(HOST_READ_MESSAGE)},
    {"_to_sparse", SPARSE},
    {"_to_sparse.sparse_dim", SPARSE},
    {"_to_sparse_csr", SPARSE},
    {"_to_sparse_csc", SPARSE},
    {"_to_sparse_bsr", SPARSE},
    {"_to_sparse_bsc", SPARSE},
    {"to_sparse", SPARSE},
    {"to_sparse.sparse_dim", SPARSE},
    {"to_sparse_csr", SPARSE},
    {"to_sparse_csc", SPARSE},
    {"to_sparse_bsr", SPARSE},
    {"to_sparse_bsc", SPARSE},
    {"sparse_coo_tensor.indices", SPARSE},
    {"sparse_coo_tensor.indices_size", SPARSE},
    {"sparse_compressed_tensor.comp_plain_value", SPARSE},
    {"sparse_compressed_tensor.comp_plain_value_size", SPARSE},
    {"sparse_csr_tensor.crow_col_value", SPARSE},
    {"sparse_csr_tensor.crow_col_value_size", SPARSE},
    {"sparse_csc_tensor.ccol_row_value", SPARSE},
    {"sparse_csc_tensor.ccol_row_value_size", SPARSE},
    {"sparse_bsr_tensor.crow_col_value", SPARSE},
    {"sparse_bsr_tensor.crow_col_value_size", SPARSE},
    {"sparse_bsc_tensor.ccol_row_value", SPARSE},
    {"sparse_bsc_tensor.ccol_row_value_size", SPARSE},
    {"_sparse_coo_tensor_unsafe", SPARSE},
    {"_sparse_compressed_tensor_unsafe", SPARSE},
    {"_sparse_csr_tensor_unsafe", SPARSE},
    {"_sparse_csc_tensor_unsafe", SPARSE},
    {"_sparse_bsr_tensor_unsafe", SPARSE},
    {"_sparse_bsc_tensor_unsafe", SPARSE},
    {"_spdiags", SPARSE},
    {"coalesce", SPARSE},
    {"is_coalesced", SPARSE},
    {"indices", SPARSE},
    {"values", SPARSE},
    {"crow_indices", SPARSE},
    {"col_indices", SPARSE},
    {"ccol_indices", SPARSE},
    {"row_indices", SPARSE},
    {"indices_copy", SPARSE},
    {"values_copy", SPARSE},
    {"crow_indices_copy", SPARSE},
    {"col_indices_copy", SPARSE},
    {"ccol_indices_copy", SPARSE},
    {"row_indices_copy", SPARSE},
    {"_indices_copy", SPARSE},
    {"_values_copy", SPARSE},
    {"_sparse_broadcast_to_copy", SPARSE},
    {"_sparse_sum", SPARSE},
    {"_sparse_sum.dtype", SPARSE},
    {"_sparse_sum.dim", SPARSE},
    {"_sparse_sum.dim_dtype", SPARSE},
    {"_sparse_softmax.int", SPARSE},
    {"_sparse_log_softmax.int", SPARSE},
    {"smm", SPARSE},
    {"sspaddmm", SPARSE},
    {"sspaddmm.out", SPARSE},
    {"embedding_sparse_backward", SPARSE_GRADIENT},
    {"_embedding_bag_sparse_backward", SPARSE_GRADIENT},
    {"_gather_sparse_backward", SPARSE_GRADIENT},
    {"_nested_tensor_from_tensor_list", NESTED},
    {"_nested_tensor_from_mask", NESTED},
    {"_nested_from_padded", NESTED},
    {"_nested_view_from_buffer", NESTED},
    {"_nested_view_from_buffer_copy", NESTED},
    {"_nested_view_from_jagged_copy", NESTED},
    {"_nested_get_values_copy", NESTED},
    {"nested_to_padded_tensor", NESTED},
    {"quantize_per_tensor", QUANTIZED},
    {"quantize_per_tensor.tensor_qparams", QUANTIZED},
    {"quantize_per_tensor.tensors", QUANTIZED},
    {"quantize_per_tensor_dynamic", QUANTIZED},
    {"quantize_per_channel", QUANTIZED},
    {"_make_per_tensor_quantized_tensor", QUANTIZED},
    {"_make_per_channel_quantized_tensor", QUANTIZED},
    {"_empty_per_channel_affine_quantized", QUANTIZED},
    {"_wrapped_quantized_linear_prepacked", LOOPED},
    {"fbgemm_pack_gemm_matrix_fp16", PACKED},
    {"fbgemm_pack_quantized_matrix", PACKED},
    {"fbgemm_pack_quantized_matrix.KN", PACKED},
    {"_wrapped_linear_prepack", PACKED},
    {"to_mkldnn", MKLDNN},
    {"set.source_Storage", STORAGE},
    {"set.source_Storage_storage_offset", STORAGE},
    {"set_.source_Storage", STORAGE},
    {"set_.source_Storage_storage_offset", STORAGE},
    {"set_.source_Tensor_storage_offset", STORAGE},
    {"_has_compatible_shallow_copy_type", SWAPS_DATA},
    {"set_data", SWAPS_DATA},
    {"shallow_copy_data_", SWAPS_DATA},
    {"_backward", ACCUMULATES},
    {"retain_grad", ACCUMULATES},
    {"_add_batch_dim", FUNCTORCH},
    {"_remove_batch_dim", FUNCTORCH},
};
BATCHING_RULES(table);
