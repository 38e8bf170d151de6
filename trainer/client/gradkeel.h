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
typedef struct gradkeel_store gradkeel_store;
typedef struct gradkeel_plan gradkeel_plan;

typedef enum gradkeel_status {
  GRADKEEL_OK = 0,
  GRADKEEL_PENDING = 1, /* the work is not finished yet */
  GRADKEEL_INVALID = 2, /* the arguments were refused, and nothing was started */
  GRADKEEL_FAILED = 3   /* the job has failed, or the group has timed out: so will all their other work */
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
  GRADKEEL_ON_GPU = 2,
  /* A flag for a store's new keys: none of them is split, under any policy. */
  GRADKEEL_KEEP_WHOLE = 4,
  /* A flag for a send or receive: its timeout counts even if the job has a longer hang timeout. */
  GRADKEEL_KEEP_TIMEOUT = 8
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

/* For a thread that tells what this rank is doing when others have long waited for it. The first blocks until
 * the sidecar asks, or the job fails. The answer, such as a stack, is due within a second; its end is kept.
 */
gradkeel_status gradkeel_await_inquiry(gradkeel_client* client);
gradkeel_status gradkeel_answer_inquiry(gradkeel_client* client, const char* text);

/* Fails what is pending, after which no host buffer is touched. Groups and work must still be released.
 * With the last handle, streams that wait for failed work go on, and its outputs are undefined. */
void gradkeel_disconnect(gradkeel_client* client);

/* Only a group's own ranks create it, each with the same name and list; nothing is sent. A null list is
 * the whole world. If a rank waits longer than the timeout for another, the group fails on all its ranks,
 * and no group with that name and list can be used again. Other groups go on, unless this one has used the
 * GPU. If the job has a hang timeout, that counts instead, and fails the job. */
gradkeel_status gradkeel_group_create(gradkeel_client* client, const char* name, const int* ranks,
                                      size_t rank_count, int64_t timeout_ms, gradkeel_group** group);
void gradkeel_group_set_timeout(gradkeel_group* group, int64_t timeout_ms);

/* From now on the group's collectives do not wait for those that the same thread has submitted on other
 * groups, nor hold those up. Only a call that writes memory which an earlier one uses, or uses what that
 * writes, waits. */
void gradkeel_group_set_independent(gradkeel_group* group);

/* Lets the sidecar free the group's NCCL communicators, which it does once all the group's ranks in its
 * pod have said so. Call it when the group's collectives have finished. It waits for no other rank. The
 * handle stays valid, and a later collective makes new communicators. */
void gradkeel_group_free_resources(gradkeel_group* group);

/* Waits for no other rank. The group's resources are freed once its work and stores are released too. */
void gradkeel_group_release(gradkeel_group* group);

/* Starts an operation, and returns without waiting for any other rank. The call and its descriptions
 * are copied; the memory that they describe must stay until the work has finished or failed.
 * A group's collectives run in the order submitted. So do a thread's, across its groups, unless those are set
 * independent. Different threads may use different groups in any order, except on a GPU. */
gradkeel_status gradkeel_submit(gradkeel_group* group, const gradkeel_call* call, gradkeel_work** work);

/* A timeout of 0 only asks. After GRADKEEL_PENDING the work goes on. */
gradkeel_status gradkeel_wait(gradkeel_work* work, int64_t timeout_ms);

/* Submits a call and waits for it, with less work than those two take. If it finishes or fails within
 * the timeout, no handle is made and `*work` is left alone. After GRADKEEL_PENDING, `*work` is its handle. */
gradkeel_status gradkeel_run_for(gradkeel_group* group, const gradkeel_call* call, int64_t timeout_ms,
                                 gradkeel_work** work);

/* The same, until it has finished or failed. */
gradkeel_status gradkeel_run(gradkeel_group* group, const gradkeel_call* call);

/* Says that no thread of this process can submit anything until one of these collectives ends. Ranks that
 * wait for each other in different groups are then named at once, and not at the timeout. It holds until a
 * collective ends or is submitted, or this is called with a count of 0. If all threads are in gradkeel_wait
 * with no timeout, the library finds that out itself. */
gradkeel_status gradkeel_set_blocked(gradkeel_client* client, gradkeel_work* const* works, size_t count);

/* Makes a stream wait for work on the GPU, and returns at once. If the work fails, the stream stays blocked.
 * For a send or receive, and while one on the GPU is unfinished, it is this thread that waits, as in
 * gradkeel_wait. */
gradkeel_status gradkeel_stream_wait(gradkeel_work* work, void* stream);

/* The rank of the group that a finished receive came from. */
int gradkeel_work_source(const gradkeel_work* work);

/* Frees the handle. Unfinished work goes on. */
void gradkeel_work_release(gradkeel_work* work);

/* Zeroed host memory that the sidecar shares, aligned to a page. An all-reduce whose input and output are the
 * same contiguous part of it is done where the data lies, unless a copy is faster. If that call fails, the
 * sidecar may still write to it. It lasts until it is freed, or until the last of the client's handles is. */
gradkeel_status gradkeel_alloc(gradkeel_client* client, uint64_t bytes, void** data);
gradkeel_status gradkeel_free(gradkeel_client* client, void* data);

/* Copies between host buffers that do not overlap, past the processor's caches. For data that will not be
 * read soon, such as a snapshot, that is faster than memcpy. It needs no client. */
void gradkeel_copy(void* to, const void* from, uint64_t bytes);

/* Stores: values under keys, each part of which one rank of a group owns. See docs/kvstore.md. */

enum gradkeel_store_op {
  GRADKEEL_STORE_INIT = 0,     /* new keys, with the inputs of the group's first rank */
  GRADKEEL_STORE_PUSH = 1,     /* each value becomes the sum of all ranks' inputs */
  GRADKEEL_STORE_PULL = 2,     /* values to outputs */
  GRADKEEL_STORE_PUSHPULL = 3, /* one and then the other */
  /* For what the ranks keep themselves, such as an optimizer's state. */
  GRADKEEL_STORE_PLACE = 4, /* new keys that get owners, but no values */
  GRADKEEL_STORE_SHARE = 5  /* of placed keys: each shard of the outputs goes from its owner to the others */
};

/* Each is written as for `gradkeel run`, with ranks of the world. A null one is the job's. */
typedef struct gradkeel_placement {
  const char* policy;   /* "balanced", "whole" or "pinned" */
  const char* ranks;    /* "0,2-3" */
  const char* exclude;  /* likewise */
  const char* reserved; /* "0=400Mi,1=1Gi" */
} gradkeel_placement;

/* The name or, if that is null, the number. */
typedef struct gradkeel_key {
  const char* name;
  int64_t number;
} gradkeel_key;

/* A key has the same type and shape in every call. Buffers that the operation does not use are not looked at.
 */
typedef struct gradkeel_entry {
  gradkeel_key key;
  int32_t type;
  uint32_t item_bytes; /* with GRADKEEL_BYTES; 0 is 1 */
  uint32_t cost; /* with GRADKEEL_STORE_PLACE: the bytes that an element costs its owner; 0 is its size */
  uint32_t dims;
  const int64_t* shape;
  gradkeel_buffer input;
  gradkeel_buffer output;
} gradkeel_entry;

typedef struct gradkeel_store_call {
  uint32_t size;  /* sizeof(gradkeel_store_call) */
  uint32_t flags; /* GRADKEEL_ON_GPU, GRADKEEL_KEEP_WHOLE */
  int32_t op;
  uint32_t entry_count;
  const gradkeel_entry* entries; /* the same keys on every rank, in any order */
  void* stream;
  const char* refusal; /* if the caller has itself found its arguments bad: why, for every rank to hear */
} gradkeel_store_call;

typedef struct gradkeel_shard {
  int32_t rank;    /* in the world */
  uint64_t offset; /* in elements, in row-major order */
  uint64_t count;
} gradkeel_shard;

/* All the group's ranks create their stores in one order. The name is for messages. The placement may be
 * null. */
gradkeel_status gradkeel_store_create(gradkeel_group* group, const char* name,
                                      const gradkeel_placement* placement, gradkeel_store** store);

/* A collective. It returns once all ranks have made the call, and the work then moves the data. If the call
 * is bad on any rank, or ranks differ, all get GRADKEEL_INVALID and the store is as it was. */
gradkeel_status gradkeel_store_submit(gradkeel_store* store, const gradkeel_store_call* call,
                                      gradkeel_work** work);

/* In order of offset. They last as long as the store. */
gradkeel_status gradkeel_store_owners(gradkeel_store* store, gradkeel_key key, const gradkeel_shard** shards,
                                      size_t* count);

/* Says how many bytes this rank keeps for placed keys, for gradkeel_aggregation_owned_bytes. */
gradkeel_status gradkeel_store_report(gradkeel_store* store, uint64_t bytes);

/* Waits for the store's work, and frees this rank's share. */
void gradkeel_store_release(gradkeel_store* store);

/* The memory that the job's placement reserves on a rank. */
gradkeel_status gradkeel_reserved(gradkeel_client* client, int rank, uint64_t* bytes);

/* Plans: the owners that a store would give its placed keys, for a group whose collectives the caller makes
 * itself, with NCCL or Gloo for example. A plan needs no client, and works in either aggregation mode. */

/* Puts the `bytes` at `own` of each of the group's ranks into `all`, in the group's order. Both are host
 * memory. It returns 0 if it succeeds, and must not call the plan. */
typedef int (*gradkeel_all_gather)(void* context, const void* own, void* all, uint64_t bytes);

typedef struct gradkeel_plan_options {
  uint32_t size; /* sizeof(gradkeel_plan_options) */
  int32_t rank;  /* in the world */
  int32_t world_size;
  uint32_t rank_count;
  const int* ranks; /* the group's, in its order; null is the whole world */
  const char* name; /* for messages */
  uint64_t number;  /* the same on all ranks, and different for each of the group's plans */
  gradkeel_placement placement;
  /* Null is $GRADKEEL_SOCKET. Without either there is no job, and the placement is the default. */
  const char* socket_path;
  gradkeel_all_gather all_gather;
  void* context;
} gradkeel_plan_options;

/* Asks the sidecar for the job's placement. It waits for no other rank. */
gradkeel_status gradkeel_plan_create(const gradkeel_plan_options* options, gradkeel_plan** plan);

/* A collective, as gradkeel_store_submit is. GRADKEEL_STORE_PLACE adds keys. GRADKEEL_STORE_SHARE, with no
 * entries, only checks that all ranks are about to send their shards. `gpu_capacity` is the memory of the
 * rank's GPU, or 0, and counts only where no sidecar knows it. If the all-gather fails, so does this. */
gradkeel_status gradkeel_plan_submit(gradkeel_plan* plan, const gradkeel_store_call* call,
                                     uint64_t gpu_capacity);

/* These are as for a store. A report succeeds even if the sidecar has gone. */
gradkeel_status gradkeel_plan_owners(gradkeel_plan* plan, gradkeel_key key, const gradkeel_shard** shards,
                                     size_t* count);
gradkeel_status gradkeel_plan_report(gradkeel_plan* plan, uint64_t bytes);

/* The memory that the plan's placement reserves on a rank of the world. */
gradkeel_status gradkeel_plan_reserved(gradkeel_plan* plan, int rank, uint64_t* bytes);

/* Takes what was reported out of the metrics. */
void gradkeel_plan_release(gradkeel_plan* plan);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
