/* Sums two numbers over all ranks, each on its own GPU. See docs/c-api.md. */
#include <cuda.h>
#include <gradkeel.h>
#include <stdio.h>
#include <stdlib.h>

static void cuda(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  fprintf(stderr, "CUDA error %d\n", (int)result);
  exit(1);
}

static void check(gradkeel_status status) {
  if (status == GRADKEEL_OK) return;
  fprintf(stderr, "%s\n", gradkeel_last_error());
  exit(1);
}

int main(void) {
  gradkeel_client* client = NULL;
  gradkeel_group* world = NULL;
  check(gradkeel_connect(NULL, -1, &client));
  check(gradkeel_group_create(client, "world", NULL, 0, 60000, &world));

  const char* local_rank = getenv("LOCAL_RANK");
  CUdevice device = 0;
  CUcontext context = NULL;
  CUdeviceptr memory = 0;
  float values[2] = {1, 2};
  cuda(cuInit(0));
  cuda(cuDeviceGet(&device, local_rank != NULL ? (int)strtol(local_rank, NULL, 10) : 0));
  cuda(cuDevicePrimaryCtxRetain(&context, device));
  cuda(cuCtxSetCurrent(context));
  cuda(cuMemAlloc(&memory, sizeof values));
  cuda(cuMemcpyHtoD(memory, values, sizeof values));

  /* The work follows the default stream, which then waits for it. Neither call blocks this thread. */
  gradkeel_work* work = NULL;
  const gradkeel_buffer buffer = {.data = (void*)memory, .bytes = sizeof values}; /* NOLINT(*-int-to-ptr) */
  const gradkeel_call call = {.size = sizeof call,
                              .flags = GRADKEEL_ON_GPU,
                              .op = GRADKEEL_ALLREDUCE,
                              .type = GRADKEEL_FLOAT32,
                              .input_count = 1,
                              .inputs = &buffer,
                              .output_count = 1,
                              .outputs = &buffer};
  check(gradkeel_submit(world, &call, &work));
  check(gradkeel_stream_wait(work, NULL));
  check(gradkeel_wait(work, GRADKEEL_FOREVER)); /* only to hear of a failure: the copy would wait anyway */
  cuda(cuMemcpyDtoH(values, memory, sizeof values));
  printf("sum %g %g on %s\n", values[0], values[1], gradkeel_gpu(client));

  gradkeel_work_release(work);
  gradkeel_group_release(world);
  gradkeel_disconnect(client);
  cuda(cuMemFree(memory));
  return 0;
}
