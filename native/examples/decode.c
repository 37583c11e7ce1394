/* Continues a prompt of token ids greedily, and prints COUNT more.
 *   vkdelegate export HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation -o lm.pte
 *   decode lm.pte 20 504 3575 282 4649 314
 */
#include <stdio.h>
#include <stdlib.h>
#include <vkdelegate.h>

static void require(int holds, const char* problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem ? problem : vkd_last_error());
  exit(1);
}

/* The model keeps the keys and values of the tokens before `start`. Gives the likeliest token after these. */
static int64_t next_token(vkd_program* program, int64_t* tokens, int64_t count, int64_t start) {
  const vkd_tensor inputs[2] = {{VKD_INT64, 2, {1, count}, tokens, (size_t)count * sizeof(int64_t)},
                                {VKD_INT64, 1, {1}, &start, sizeof start}};
  vkd_tensor logits;
  require(vkd_run(program, "forward", inputs, 2, &logits, 1) == VKD_OK, NULL);
  require(logits.dtype == VKD_FLOAT32, "the model does not give float32 scores");
  const float* scores = logits.data;
  size_t best = 0;
  for (size_t n = 1; n < logits.bytes / sizeof(float); ++n) best = scores[n] > scores[best] ? n : best;
  return (int64_t)best;
}

int main(int argc, char** argv) {
  require(argc > 3, "usage: decode MODEL.pte COUNT TOKEN ...");
  const int64_t wanted = strtoll(argv[2], NULL, 10), length = argc - 3;
  int64_t* prompt = calloc((size_t)length, sizeof(int64_t));
  require(prompt != NULL, "no memory");
  for (int n = 0; n < length; ++n) prompt[n] = strtoll(argv[3 + n], NULL, 10);

  vkd_program* program = NULL;
  require(vkd_open(argv[1], NULL, &program) == VKD_OK, NULL);
  int64_t token = 0;
  for (int64_t n = 0; n < wanted; ++n) {
    token = n ? next_token(program, &token, 1, length + n - 1) : next_token(program, prompt, length, 0);
    printf("%lld\n", (long long)token);
  }

  free(prompt);
  vkd_close(program);
  return 0;
}
