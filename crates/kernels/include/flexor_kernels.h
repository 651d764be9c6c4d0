/* The C ABI of flexor-kernels. Each flexor_NAME is the Rust function ops::NAME, whose documentation applies.
 *
 * A function checks its arguments, queues its kernels and returns 0. It returns 1 for a bad argument and 2 for any
 * other failure, and flexor_last_error() then says what happened. All functions may be called from any thread. */
#pragma once
#include <stdint.h>

#ifdef __cplusplus
#define FLEXOR_API extern "C"
#else
#define FLEXOR_API
#endif

enum { FLEXOR_BF16, FLEXOR_F16, FLEXOR_F32, FLEXOR_E4M3, FLEXOR_I32, FLEXOR_U8 };
enum { FLEXOR_LINEAR, FLEXOR_R128C4, FLEXOR_R8C4, FLEXOR_R8C16 };
enum { FLEXOR_SILU, FLEXOR_GELU, FLEXOR_GELU_TANH };

typedef struct {
  void* handle;        /* a CUstream or cudaStream_t of the device's primary context */
  int32_t device;      /* or -1, to compile the kernels into the cache and run nothing */
  uint32_t capability; /* to compile for, such as 90; 0 for the device's own */
} FlexorStream;

/* The memory must stay allocated until the queued work is done. Strides count elements. */
typedef struct {
  uint64_t address;
  int32_t device;
  int32_t dtype;
  int64_t rank;
  int64_t shape[4];
  int64_t strides[4];
} FlexorTensor;

typedef FlexorTensor FlexorOptionalTensor; /* a pointer to it may be null */

typedef struct {
  FlexorTensor data;
  FlexorTensor scales;
} FlexorPanels;

typedef FlexorPanels FlexorOptionalPanels; /* a pointer to it may be null */

/* A null pointer to it means SwiGLU. */
typedef struct {
  int32_t activation;
  float alpha;
  float limit; /* INFINITY for none */
  float up_offset;
  int32_t interleaved;
  int32_t transposed;
} FlexorExpertForm;

/* This thread's last failure. The text lasts until its next one. */
FLEXOR_API const char* flexor_last_error(void);

FLEXOR_API int flexor_load_nvrtc(const char* path);

/* Generated from src/ffi.rs. */

FLEXOR_API int flexor_select_experts(
    const FlexorStream* stream,
    const FlexorTensor* logits,
    const FlexorOptionalTensor* bias,
    int64_t sigmoid,
    int64_t renormalize,
    double scale,
    int64_t groups,
    int64_t top_groups,
    const FlexorTensor* weights,
    const FlexorTensor* chosen);

FLEXOR_API int flexor_select_experts_backward(
    const FlexorStream* stream,
    const FlexorTensor* grad_weights,
    const FlexorTensor* logits,
    const FlexorTensor* chosen,
    int64_t sigmoid,
    int64_t renormalize,
    double scale,
    const FlexorTensor* grad_logits);

FLEXOR_API int flexor_sort_slots(
    const FlexorStream* stream,
    const FlexorTensor* chosen,
    int64_t first_local,
    int64_t align,
    const FlexorTensor* scratch,
    const FlexorTensor* index_map,
    const FlexorTensor* row_slots,
    const FlexorTensor* offsets,
    const FlexorTensor* counts);

FLEXOR_API int flexor_permute(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* index_map,
    const FlexorTensor* row_slots,
    const FlexorTensor* out);

FLEXOR_API int flexor_gather_scales(
    const FlexorStream* stream,
    const FlexorTensor* scales,
    const FlexorTensor* index,
    int64_t divisor,
    const FlexorTensor* out);

FLEXOR_API int flexor_finalize(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* index_map,
    const FlexorOptionalTensor* weights,
    const FlexorTensor* out);

FLEXOR_API int flexor_finalize_backward(
    const FlexorStream* stream,
    const FlexorTensor* grad,
    const FlexorTensor* x,
    const FlexorTensor* index_map,
    const FlexorTensor* row_slots,
    const FlexorTensor* weights,
    const FlexorTensor* grad_x,
    const FlexorTensor* grad_weights);

FLEXOR_API int flexor_swiglu(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorOptionalTensor* row_weights,
    int64_t gate_first,
    const FlexorTensor* out);

FLEXOR_API int flexor_swiglu_backward(
    const FlexorStream* stream,
    const FlexorTensor* grad,
    const FlexorTensor* x,
    int64_t gate_first,
    const FlexorTensor* grad_x);

FLEXOR_API int flexor_weighted_swiglu(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* row_weights,
    const FlexorExpertForm* form,
    const FlexorTensor* out);

FLEXOR_API int flexor_weighted_swiglu_backward(
    const FlexorStream* stream,
    const FlexorTensor* grad,
    const FlexorTensor* x,
    const FlexorTensor* row_weights,
    const FlexorExpertForm* form,
    const FlexorTensor* grad_x,
    const FlexorTensor* activation,
    const FlexorTensor* shares);

FLEXOR_API int flexor_quantize(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* out,
    const FlexorTensor* out_scales);

FLEXOR_API int flexor_dequantize(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* scales,
    const FlexorTensor* out);

FLEXOR_API int flexor_swiglu_fp8(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* scales,
    int64_t gate_first,
    const FlexorTensor* out,
    const FlexorTensor* out_scales);

FLEXOR_API int flexor_finalize_fp8(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* scales,
    const FlexorTensor* index_map,
    const FlexorOptionalTensor* weights,
    const FlexorTensor* out,
    const FlexorTensor* out_scales);

FLEXOR_API int flexor_convert_scales(
    const FlexorStream* stream,
    const FlexorTensor* scales,
    int64_t rows,
    int64_t columns,
    int64_t source,
    int64_t target,
    const FlexorTensor* out);

FLEXOR_API int flexor_grouped_gemm(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* weights,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    int64_t transposed,
    const FlexorTensor* out);

FLEXOR_API int flexor_grouped_swiglu(
    const FlexorStream* stream,
    const FlexorTensor* tokens,
    const FlexorTensor* gate_up,
    const FlexorOptionalTensor* bias,
    const FlexorTensor* row_slots,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    const FlexorTensor* row_weights,
    int64_t top_k,
    const FlexorExpertForm* form,
    const FlexorTensor* preactivation,
    const FlexorTensor* activation);

FLEXOR_API int flexor_grouped_swiglu_backward(
    const FlexorStream* stream,
    const FlexorTensor* tokens,
    const FlexorTensor* down,
    const FlexorTensor* preactivation,
    const FlexorTensor* row_slots,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    const FlexorTensor* row_weights,
    int64_t top_k,
    const FlexorExpertForm* form,
    const FlexorTensor* grad_preactivation,
    const FlexorTensor* activation,
    const FlexorTensor* shares);

FLEXOR_API int flexor_grouped_weight_gradient(
    const FlexorStream* stream,
    const FlexorTensor* tokens,
    const FlexorTensor* sorted,
    const FlexorTensor* row_slots,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    int64_t top_k,
    int64_t tokens_first,
    const FlexorTensor* out);

FLEXOR_API int flexor_weight_panels(
    const FlexorStream* stream,
    const FlexorTensor* stack,
    const FlexorOptionalPanels* by_rows,
    const FlexorOptionalPanels* by_columns);

FLEXOR_API int flexor_sorted_panels(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorOptionalTensor* row_slots,
    const FlexorTensor* offsets,
    int64_t top_k,
    int64_t in_blocks,
    const FlexorOptionalPanels* by_rows,
    const FlexorOptionalPanels* by_columns);

FLEXOR_API int flexor_swiglu_panels(
    const FlexorStream* stream,
    const FlexorTensor* x,
    const FlexorTensor* row_weights,
    const FlexorTensor* offsets,
    const FlexorExpertForm* form,
    const FlexorPanels* by_rows);

FLEXOR_API int flexor_swiglu_backward_panels(
    const FlexorStream* stream,
    const FlexorTensor* grad,
    const FlexorTensor* x,
    const FlexorTensor* row_weights,
    const FlexorTensor* offsets,
    const FlexorExpertForm* form,
    const FlexorPanels* by_rows,
    const FlexorPanels* by_columns,
    const FlexorPanels* activation,
    const FlexorTensor* shares);

FLEXOR_API int flexor_grouped_gemm_fp8(
    const FlexorStream* stream,
    const FlexorPanels* x,
    const FlexorOptionalTensor* row_slots,
    int64_t top_k,
    const FlexorPanels* weights,
    const FlexorOptionalTensor* bias,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    const FlexorTensor* out);

FLEXOR_API int flexor_grouped_forward_fp8(
    const FlexorStream* stream,
    const FlexorPanels* x,
    const FlexorOptionalTensor* row_slots,
    int64_t top_k,
    const FlexorOptionalTensor* stack,
    const FlexorOptionalTensor* bias,
    const FlexorOptionalTensor* row_weights,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    const FlexorExpertForm* form,
    const FlexorPanels* weights,
    const FlexorOptionalPanels* for_backward,
    const FlexorTensor* out,
    const FlexorOptionalPanels* activation);

FLEXOR_API int flexor_grouped_weight_gradient_fp8(
    const FlexorStream* stream,
    const FlexorPanels* left,
    const FlexorPanels* right,
    const FlexorTensor* offsets,
    const FlexorTensor* scratch,
    int64_t rows,
    int64_t right_in_blocks,
    const FlexorTensor* out);

FLEXOR_API int flexor_attention(
    const FlexorStream* stream,
    const FlexorTensor* q,
    const FlexorTensor* k,
    const FlexorTensor* v,
    const FlexorOptionalTensor* query_extent,
    const FlexorOptionalTensor* key_extent,
    int64_t causal,
    double scale,
    const FlexorTensor* plan,
    const FlexorTensor* out,
    const FlexorTensor* log_sums);

FLEXOR_API int flexor_attention_backward(
    const FlexorStream* stream,
    const FlexorTensor* grad,
    const FlexorTensor* q,
    const FlexorTensor* k,
    const FlexorTensor* v,
    const FlexorTensor* out,
    const FlexorTensor* log_sums,
    const FlexorOptionalTensor* query_extent,
    const FlexorOptionalTensor* key_extent,
    int64_t causal,
    double scale,
    const FlexorTensor* plan,
    const FlexorTensor* scratch,
    const FlexorTensor* grad_q,
    const FlexorTensor* grad_k,
    const FlexorTensor* grad_v);

FLEXOR_API int flexor_general_attention(
    const FlexorStream* stream,
    const FlexorTensor* q,
    const FlexorTensor* k,
    const FlexorTensor* v,
    const FlexorOptionalTensor* query_extent,
    const FlexorOptionalTensor* key_extent,
    const FlexorOptionalTensor* sinks,
    int64_t causal,
    int64_t window,
    double scale,
    const FlexorTensor* plan,
    const FlexorTensor* out,
    const FlexorTensor* log_sums);

FLEXOR_API int flexor_general_attention_backward(
    const FlexorStream* stream,
    const FlexorTensor* grad,
    const FlexorOptionalTensor* grad_log_sums,
    const FlexorTensor* q,
    const FlexorTensor* k,
    const FlexorTensor* v,
    const FlexorTensor* out,
    const FlexorTensor* log_sums,
    const FlexorOptionalTensor* query_extent,
    const FlexorOptionalTensor* key_extent,
    const FlexorOptionalTensor* sinks,
    int64_t causal,
    int64_t window,
    double scale,
    const FlexorTensor* plan,
    const FlexorTensor* scratch,
    const FlexorOptionalTensor* turns,
    const FlexorTensor* grad_q,
    const FlexorTensor* grad_k,
    const FlexorTensor* grad_v,
    const FlexorOptionalTensor* sink_shares);

FLEXOR_API int flexor_attention_decode(
    const FlexorStream* stream,
    const FlexorTensor* q,
    const FlexorTensor* k,
    const FlexorTensor* v,
    const FlexorOptionalTensor* query_mask,
    const FlexorOptionalTensor* key_mask,
    double scale,
    const FlexorTensor* out);
