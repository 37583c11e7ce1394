/* Prints the class of a picture, with a model that takes float32[1, 3, height, width] normalized as for ImageNet.
 *   vkdelegate export microsoft/resnet-50 -o resnet.pte
 *   convert photo.jpg -resize '224x224!' -depth 8 rgb:photo.rgb
 *   classify resnet.pte photo.rgb
 */
#include <stdio.h>
#include <stdlib.h>
#include <vkdelegate.h>

static const float kMean[3] = {0.485f, 0.456f, 0.406f}, kDeviation[3] = {0.229f, 0.224f, 0.225f};

static void require(int holds, const char* problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem ? problem : vkd_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  require(argc == 3, "usage: classify MODEL.pte PICTURE.rgb");
  vkd_program* program = NULL;
  const vkd_method* method = NULL;
  require(vkd_open(argv[1], NULL, &program) == VKD_OK, NULL);
  require(vkd_find_method(program, "forward", &method) == VKD_OK, NULL);
  require(method->input_count == 1 && method->inputs[0].rank == 4, "the model does not take one picture");

  const int64_t height = method->inputs[0].max_shape[2], width = method->inputs[0].max_shape[3];
  const size_t pixels = (size_t)(height * width), bytes = 3 * pixels * sizeof(float);
  float* planes = malloc(bytes);
  FILE* picture = fopen(argv[2], "rb");
  require(planes && picture, "cannot read the picture");
  for (size_t n = 0; n < 3 * pixels; ++n) {
    const int level = fgetc(picture);
    require(level != EOF, "the picture is smaller than the model's input");
    planes[n % 3 * pixels + n / 3] = ((float)level / 255 - kMean[n % 3]) / kDeviation[n % 3];
  }
  fclose(picture);

  const vkd_tensor image = {VKD_FLOAT32, 4, {1, 3, height, width}, planes, bytes};
  vkd_tensor logits;
  require(vkd_run(program, "forward", &image, 1, &logits, 1) == VKD_OK, NULL);
  require(logits.dtype == VKD_FLOAT32, "the model does not give float32 scores");
  const float* scores = logits.data;
  size_t best = 0;
  for (size_t n = 1; n < logits.bytes / sizeof(float); ++n) best = scores[n] > scores[best] ? n : best;
  printf("%zu\n", best);

  free(planes);
  vkd_close(program);
  return 0;
}
