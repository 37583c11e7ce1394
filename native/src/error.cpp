#include "error.h"

namespace vkd {

std::string text(std::initializer_list<Phrase> phrases) {
  std::string whole;
  for (const Phrase& phrase : phrases) whole += phrase.text;
  return whole;
}

std::string join(const std::vector<std::string>& items, const char* separator) {
  std::string whole;
  for (size_t n = 0; n < items.size(); ++n) whole += (n ? separator : "") + items[n];
  return whole;
}

void fail(vkd_status status, std::initializer_list<Phrase> message) { throw Error(status, text(message)); }

void damaged(const std::string& symptom) {
  fail(VKD_BAD_FILE, {"the file is truncated or damaged: ", symptom, ". Copy or export it again"});
}

}  // namespace vkd
