/* Runs the plans that are stored in a .pte on a Vulkan device. docs/native.md is the guide.
 *
 * Errors: no function throws or aborts. One that returns a status other than VKD_OK has set vkd_last_error().
 * Threads: a program is for one thread at a time, which may be any. Different programs may be used at the same time.
 * Text, paths included, is UTF-8. */
#ifndef VKDELEGATE_H
#define VKDELEGATE_H

#include <stddef.h>
#include <stdint.h>

#if !defined(_WIN32)
#define VKD_API __attribute__((visibility("default")))
#elif defined(VKD_EXPORTS)
#define VKD_API __declspec(dllexport)
#else
#define VKD_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define VKD_MAX_RANK 32

typedef enum vkd_status {
  VKD_OK = 0,
  VKD_BAD_ARGUMENT = 1,  /* such as a wrong shape or dtype, or an index that is out of range */
  VKD_BAD_FILE = 2,      /* missing, damaged, or newer than this library */
  VKD_UNSUPPORTED = 3,   /* the file has operators for the CPU, or for another delegate */
  VKD_NO_DEVICE = 4,     /* no Vulkan loader, driver or matching device */
  VKD_NO_PLAN = 5,       /* no stored plan fits the device */
  VKD_OUT_OF_MEMORY = 6, /* of the host or the device */
  VKD_DEVICE_LOST = 7,   /* close the program, and open it again */
  VKD_FAILED = 8         /* any other failure of the driver or the system, or a loop that does not end */
} vkd_status;

/* The numbers are ExecuTorch's. */
typedef enum vkd_dtype {
  VKD_NONE = -1, /* Python's None, or text: an argument or result that holds nothing */
  VKD_UINT8 = 0,
  VKD_INT8 = 1,
  VKD_INT16 = 2,
  VKD_INT32 = 3,
  VKD_INT64 = 4,
  VKD_FLOAT16 = 5,
  VKD_FLOAT32 = 6,
  VKD_FLOAT64 = 7,
  VKD_COMPLEX64 = 9, /* two floats, the real part first */
  VKD_BOOL = 11,
  VKD_BFLOAT16 = 15,
  VKD_UINT16 = 27,
  VKD_UINT32 = 28,
  VKD_UINT64 = 29,
  VKD_DTYPE_MAX_ENUM = 0x7FFFFFFF
} vkd_dtype;

/* Dense and row-major. Python's int, float and bool are VKD_INT64, VKD_FLOAT64 and VKD_BOOL of rank 0. */
typedef struct vkd_tensor {
  vkd_dtype dtype;
  size_t rank;
  int64_t shape[VKD_MAX_RANK];
  void* data;
  size_t bytes;
} vkd_tensor;

/* An input or output. A size is dynamic where its two bounds differ. */
typedef struct vkd_parameter {
  const char* name;
  vkd_dtype dtype;
  size_t rank;
  int64_t min_shape[VKD_MAX_RANK];
  int64_t max_shape[VKD_MAX_RANK];
  int is_mutated; /* a run changes this input in place. It only reads the others */
} vkd_parameter;

typedef struct vkd_method {
  const char* name;
  size_t input_count;
  const vkd_parameter* inputs;
  size_t output_count;
  const vkd_parameter* outputs;
} vkd_method;

/* A file by its path, or else bytes, which must last unchanged until the program is closed. */
typedef struct vkd_source {
  const char* path;
  const void* bytes;
  size_t size;
} vkd_source;

/* Zero in any field, or a null pointer to the whole, gives the default. */
typedef struct vkd_options {
  const char* device;            /* its number, or part of its name. By default a GPU comes before a CPU */
  const char* cache_folder;      /* for compiled pipelines. By default none are kept */
  const char* excluded_features; /* such as "float16,subgroups", for a driver that gets them wrong */
  const vkd_source* data;        /* .ptd files with the weights. By default the one beside the .pte, of the same name */
  size_t data_count;
  double loop_seconds; /* a run fails if a while loop in the model is still going after so long. By default 600 */
} vkd_options;

typedef struct vkd_program vkd_program;

/* Both pick a device and the best stored plan for it, and load every method. On failure *program is null. */
VKD_API vkd_status vkd_open(const char* path, const vkd_options* options, vkd_program** program);
VKD_API vkd_status vkd_open_memory(const void* bytes, size_t size, const vkd_options* options, vkd_program** program);

/* Takes a null pointer too. */
VKD_API void vkd_close(vkd_program* program);

/* What these give lasts until the program is closed. vkd_method_at gives null past the last method. */
VKD_API size_t vkd_method_count(const vkd_program* program);
VKD_API const vkd_method* vkd_method_at(const vkd_program* program, size_t index);
VKD_API vkd_status vkd_find_method(const vkd_program* program, const char* name, const vkd_method** method);
VKD_API const char* vkd_device_name(const vkd_program* program);
VKD_API const char* vkd_plan_name(const vkd_program* program); /* the target that the chosen plan was made for */

/* Runs a method, by default "forward", and waits for it. The counts must be the method's own.
 * It fills in `outputs`, whose data is the program's, and lasts until that method's next run. */
VKD_API vkd_status vkd_run(vkd_program* program, const char* method, const vkd_tensor* inputs, size_t input_count,
                           vkd_tensor* outputs, size_t output_count);

/* Gives every buffer that runs mutate, such as a cache of keys and values, the contents that it had at export. */
VKD_API vkd_status vkd_reset(vkd_program* program);

/* A target file for `vkdelegate pack --target`. The text lasts until this thread asks for another. */
VKD_API vkd_status vkd_target_json(const vkd_options* options, const char** json);

/* The cause and the fix of this thread's latest failure. The text lasts until its next one. */
VKD_API const char* vkd_last_error(void);

/* As PyTorch names it, and the bytes of one element. They are "none" and 0 for anything that is not a dtype. */
VKD_API const char* vkd_dtype_name(vkd_dtype dtype);
VKD_API size_t vkd_dtype_size(vkd_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
