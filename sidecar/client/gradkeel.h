/* The C interface to a rank's gradkeel sidecar. See docs/c-api.md.
 *
 * Every function may be called from any thread, but not from the child of a fork. */
#ifndef GRADKEEL_H
#define GRADKEEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct gradkeel_client gradkeel_client;
typedef struct gradkeel_group gradkeel_group;
typedef struct gradkeel_work gradkeel_work;

typedef enum gradkeel_status {
  GRADKEEL_OK = 0,
  GRADKEEL_PENDING = 1, /* the work is not finished yet */
  GRADKEEL_INVALID = 2, /* the arguments were refused, and nothing was started */
  GRADKEEL_FAILED = 3   /* the job has failed: so will all that is pending, and all that follows */
} gradkeel_status;

/* "Per rank" is one buffer for each rank of the group, or a single one that is cut into equal parts.
 * A rank's buffers that its operation does not use are not looked at. */
enum gradkeel_op {
  GRADKEEL_ALLREDUCE = 0,      /* one input and one output, which may be the same */
  GRADKEEL_REDUCE = 1,         /* one input; one output at the root */
  GRADKEEL_BROADCAST = 2,      /* one input at the root; one output elsewhere */
  GRADKEEL_ALLGATHER = 3,      /* one input; outputs per rank */
  GRADKEEL_REDUCE_SCATTER = 4, /* inputs per rank; one output */
  GRADKEEL_GATHER = 5,         /* one input; outputs per rank at the root */
  GRADKEEL_SCATTER = 6,        /* inputs per rank at the root; one output */
  GRADKEEL_ALLTOALL = 7,       /* inputs and outputs per rank, whose sizes may differ */
  GRADKEEL_BARRIER = 8,
  GRADKEEL_SEND = 9, /* one input */
  GRADKEEL_RECV = 10 /* one output, of the size and type that were sent */
};

enum gradkeel_type {
  GRADKEEL_BYTES = 0, /* any other type: it can be moved, but not reduced */
  GRADKEEL_FLOAT64 = 1,
  GRADKEEL_FLOAT32 = 2,
  GRADKEEL_FLOAT16 = 3,
  GRADKEEL_BFLOAT16 = 4,
  GRADKEEL_COMPLEX128 = 5,
  GRADKEEL_COMPLEX64 = 6,
  GRADKEEL_COMPLEX32 = 7,
  GRADKEEL_INT64 = 8,
  GRADKEEL_INT32 = 9,
  GRADKEEL_INT16 = 10,
  GRADKEEL_INT8 = 11,
  GRADKEEL_UINT8 = 12,
  GRADKEEL_BOOL = 13
};

enum gradkeel_reduction {
  GRADKEEL_SUM = 0,
  GRADKEEL_PREMUL_SUM = 1, /* each rank's values are first multiplied by its own factor */
  GRADKEEL_AVERAGE = 2,
  GRADKEEL_PRODUCT = 3,
  GRADKEEL_MIN = 4,
  GRADKEEL_MAX = 5,
  GRADKEEL_AND = 6,
  GRADKEEL_OR = 7,
  GRADKEEL_XOR = 8
};

enum {
  GRADKEEL_ANY_SOURCE = -1, /* as the peer of a receive */
  GRADKEEL_FOREVER = -1,    /* as a timeout */
  /* A flag: gradkeel_wait follows at once and starts the collective, which spares a thread switch. */
  GRADKEEL_WILL_WAIT = 1,
  /* A flag: the buffers are contiguous memory of the rank's GPU, and the work follows the call's stream. */
  GRADKEEL_ON_GPU = 2
};

/* With `dims` 0 it is `bytes` contiguous bytes. Otherwise it is an array, taken in
 * row-major order, whose items together have `bytes` bytes. */
typedef struct gradkeel_buffer {
  void* data;
  uint64_t bytes;
  uint64_t dims;
  const int64_t* shape;   /* in items */
  const int64_t* strides; /* in bytes */
} gradkeel_buffer;

/* Zero what you do not set. Later releases may add fields at the end. */
typedef struct gradkeel_call {
  uint32_t size; /* sizeof(gradkeel_call) */
  uint32_t flags;
  int32_t op;
  int32_t type;
  int32_t reduction;
  int32_t peer; /* the root, or the other end of a send or receive, as a rank of the group */
  int32_t tag;  /* a receive takes only sends with its tag */
  uint32_t input_count;
  uint32_t output_count;
  const gradkeel_buffer* inputs;
  const gradkeel_buffer* outputs;
  double factor;
  void* stream;       /* with GRADKEEL_ON_GPU: a cudaStream_t or CUstream; null is the default stream */
  int64_t timeout_ms; /* for this call, in place of its group's; 0 leaves that */
} gradkeel_call;

/* Why this thread's last call returned GRADKEEL_INVALID or GRADKEEL_FAILED. */
const char* gradkeel_last_error(void);

/* A null path is $GRADKEEL_SOCKET, and a negative rank is $RANK. The launcher sets both. */
gradkeel_status gradkeel_connect(const char* socket_path, int rank, gradkeel_client** client);
int gradkeel_rank(const gradkeel_client* client);
int gradkeel_world_size(const gradkeel_client* client);

/* The UUID of this rank's GPU, or "" for a CPU rank. */
const char* gradkeel_gpu(const gradkeel_client* client);

/* Fails the job, on every rank, with this reason. */
void gradkeel_abort(gradkeel_client* client, const char* reason);

/* Fails what is pending, after which no host buffer is touched. Groups and work must still be released.
 * With the last handle, streams that wait for failed work go on, and its outputs are undefined. */
void gradkeel_disconnect(gradkeel_client* client);

/* Only a group's own ranks create it, each with the same name and list; nothing is sent. A null list is
 * the whole world. The job fails if a rank waits longer than the timeout for another. */
gradkeel_status gradkeel_group_create(gradkeel_client* client, const char* name, const int* ranks,
                                      size_t rank_count, int64_t timeout_ms, gradkeel_group** group);
void gradkeel_group_set_timeout(gradkeel_group* group, int64_t timeout_ms);
void gradkeel_group_release(gradkeel_group* group);

/* Starts an operation, and returns without waiting for any other rank. The call and its descriptions
 * are copied; the memory that they describe must stay until the work has finished or failed.
 * A rank's collectives run in the order submitted, across all its groups. */
gradkeel_status gradkeel_submit(gradkeel_group* group, const gradkeel_call* call, gradkeel_work** work);

/* A timeout of 0 only asks. After GRADKEEL_PENDING the work goes on. */
gradkeel_status gradkeel_wait(gradkeel_work* work, int64_t timeout_ms);

/* Makes a stream wait for work on the GPU, and returns at once. If the work fails, the stream stays blocked.
 * For a send or receive it is this thread that waits, as in gradkeel_wait. */
gradkeel_status gradkeel_stream_wait(gradkeel_work* work, void* stream);

/* The rank of the group that a finished receive came from. */
int gradkeel_work_source(const gradkeel_work* work);

/* Frees the handle. Unfinished work goes on. */
void gradkeel_work_release(gradkeel_work* work);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
