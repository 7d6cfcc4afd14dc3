/* The C interface of the kernship runtime: load an op or an export, prepare it for a device, and
 * run it on a stream.
 *
 * Every function that returns a ks_status leaves its reason in ks_last_error(). None throws or
 * aborts. An op holds GPU code: trust it as you would a shared library.
 */
#ifndef KERNSHIP_KERNSHIP_H
#define KERNSHIP_KERNSHIP_H

/* NOLINTBEGIN(modernize-*, performance-enum-size, readability-identifier-naming): this is C. */
#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define KS_API __attribute__((visibility("default")))
#define KS_MAX_RANK 12

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ks_status {
  KS_OK = 0,
  KS_BAD_OP = 1,       /* not a whole, valid op of a known format version, or not its weights */
  KS_BAD_ARGUMENT = 2, /* the call is outside what the op was built for; nothing was launched */
  KS_UNSUPPORTED = 3,  /* no driver, no such device, or the device cannot run this op */
  KS_DRIVER_ERROR = 4,
  KS_IO_ERROR = 5,
  KS_INTERNAL_ERROR = 6
} ks_status;

/* Immutable, and safe to share between threads. */
typedef struct ks_op ks_op;

/* An op prepared for one device. One thread may use it at a time. It keeps its op alive. */
typedef struct ks_context ks_context;

typedef struct ks_scalar {
  int32_t is_float;
  int64_t int_value;
  double float_value;
} ks_scalar;

typedef struct ks_arguments {
  const DLTensor* tensors;
  size_t num_tensors;
  const ks_scalar* scalars;
  size_t num_scalars;
} ks_arguments;

/* One tensor of an op's signature. A size that varies between calls is -1. */
typedef struct ks_tensor_info {
  const char* name;
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[KS_MAX_RANK];
  int32_t written;
} ks_tensor_info;

/* An output for given arguments. With input < 0 the caller allocates `bytes`; otherwise the output
 * is a view of that input, `byte_offset` past its first element. */
typedef struct ks_layout {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[KS_MAX_RANK];
  int64_t strides[KS_MAX_RANK];
  size_t bytes;
  int32_t input;
  int64_t byte_offset;
} ks_layout;

KS_API const char* ks_version(void);

/* The calling thread's latest failure; valid until its next one. */
KS_API const char* ks_last_error(void);

/* Loading needs no GPU. The bytes are copied. */
KS_API ks_status ks_op_load(const void* data, size_t size, ks_op** op);
KS_API ks_status ks_op_load_file(const char* path, ks_op** op);
/* Loads an export's op, and maps and checks its weights. `path` is the export's folder or, where
 * that has several ops, one's .ksop file. Replacing the export later does not affect the result. */
KS_API ks_status ks_op_load_export(const char* path, ks_op** op);
/* Writes the op alone, without an export's weights. */
KS_API ks_status ks_op_save_file(const ks_op* op, const char* path);
KS_API void ks_op_free(ks_op* op);

/* Signature, guards, steps and binaries as text that lives as long as the op. */
KS_API ks_status ks_op_describe(const ks_op* op, const char** text);
KS_API size_t ks_op_num_inputs(const ks_op* op);
KS_API size_t ks_op_num_scalars(const ks_op* op);
KS_API size_t ks_op_num_outputs(const ks_op* op);
KS_API ks_status ks_op_input(const ks_op* op, size_t index, ks_tensor_info* info);
KS_API ks_status ks_op_output(const ks_op* op, size_t index, ks_tensor_info* info);

/* The op's weights and, where `written`, its state. They are no part of a call's arguments. */
KS_API size_t ks_op_num_held(const ks_op* op);
KS_API ks_status ks_op_held(const ks_op* op, size_t index, ks_tensor_info* info, ks_layout* layout);

/* Reads only dtypes, shapes and strides, and needs no GPU. */
KS_API ks_status ks_op_infer_outputs(const ks_op* op, const ks_arguments* arguments,
                                     ks_layout* outputs, size_t num_outputs);

/* Loads the op's modules into the device's primary context. The context's CUDA graphs serve the
 * first stream that it runs on, so prepare one per stream. For an op from ks_op_load_export, the
 * contexts of one device share one copy of the weights, and each has its own state. */
KS_API ks_status ks_prepare(const ks_op* op, int32_t device, ks_context** context);
/* ks_op_load_export and ks_prepare in one call. */
KS_API ks_status ks_open(const char* path, int32_t device, ks_context** context);
/* A context of an export first waits for the device. Your own CUDA graphs must not replay its runs
 * afterwards, since its state is freed, and the weights with their last context. */
KS_API void ks_context_free(ks_context* context);

/* A new handle of the context's op, to be freed with ks_op_free. Contexts that are prepared from it
 * share this one's weights. */
KS_API ks_status ks_context_op(const ks_context* context, ks_op** op);
/* Where the tensors of a run must be. */
KS_API DLDevice ks_context_device(const ks_context* context);

/* Enqueues what gives an export's state the values that it was exported with. Like ks_run, it does
 * not wait, and may be captured in a CUDA graph. */
KS_API ks_status ks_reset_state(ks_context* context, void* stream);

/* For an op that was loaded without its weights: binds tensors of yours, in the order of ks_op_held
 * and aligned to 256 bytes. Their memory must last until other tensors are bound, or the last run.
 */
KS_API ks_status ks_hold(ks_context* context, const DLTensor* tensors, size_t num_tensors);

KS_API ks_status ks_workspace_size(ks_context* context, const ks_arguments* arguments,
                                   size_t* bytes);

/* Checks every guard, then enqueues the op on `stream` (a CUstream or cudaStream_t). It does not
 * synchronise, and may be captured in a CUDA graph. It allocates only to build a graph of its own,
 * when sizes recur, and for a matrix product of a new size. Entries of `outputs` that are views of
 * inputs are ignored. The workspace must be aligned to 256 bytes, and is best kept at one address.
 * Random operators draw anew in every run, and in every replay of a graph. */
KS_API ks_status ks_run(ks_context* context, const ks_arguments* arguments, const DLTensor* outputs,
                        size_t num_outputs, void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size, readability-identifier-naming) */

#endif
