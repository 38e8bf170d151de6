/* Sums two numbers over all ranks through the C interface. See docs/c-api.md. */
#include <gradkeel.h>
#include <stdio.h>

int main(void) {
  gradkeel_client* client = NULL;
  gradkeel_group* world = NULL;
  float values[2] = {1, 2};
  const gradkeel_buffer buffer = {.data = values, .bytes = sizeof values};
  const gradkeel_call call = {.size = sizeof call,
                              .op = GRADKEEL_ALLREDUCE,
                              .type = GRADKEEL_FLOAT32,
                              .reduction = GRADKEEL_SUM,
                              .input_count = 1,
                              .inputs = &buffer,
                              .output_count = 1,
                              .outputs = &buffer};
  if (gradkeel_connect(NULL, -1, &client) != GRADKEEL_OK ||
      gradkeel_group_create(client, "world", NULL, 0, 60000, &world) != GRADKEEL_OK ||
      gradkeel_run(world, &call) != GRADKEEL_OK) {
    fprintf(stderr, "%s\n", gradkeel_last_error());
    return 1;
  }
  printf("sum %g %g\n", values[0], values[1]);
  gradkeel_group_release(world);
  gradkeel_disconnect(client);
  return 0;
}
