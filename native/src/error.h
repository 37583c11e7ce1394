// Inside the library a failure is an exception. status.h turns it into a status.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include "vkdelegate.h"

namespace vkd {

struct Error : std::runtime_error {
  Error(vkd_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  vkd_status status;
};

// A part of a message: text, or a number.
struct Phrase {
  Phrase(const char* words) : text(words) {}
  Phrase(std::string words) : text(std::move(words)) {}
  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Phrase(Number number) : text(std::to_string(number)) {}
  std::string text;
};

template <typename Phrases>
std::string join(const Phrases& phrases, const char* separator) {
  std::string whole;
  const char* before = "";
  for (const auto& phrase : phrases) whole += std::exchange(before, separator) + Phrase(phrase).text;
  return whole;
}

inline std::string text(std::initializer_list<Phrase> phrases) { return join(phrases, ""); }

[[noreturn]] inline void fail(vkd_status status, std::initializer_list<Phrase> message) {
  throw Error(status, text(message));
}

[[noreturn]] inline void damaged(const std::string& symptom) {
  fail(VKD_BAD_FILE, {"the file is truncated or damaged: ", symptom, ". Copy or export it again"});
}

inline void check_file(bool is_sound, const char* symptom) {
  if (!is_sound) damaged(symptom);
}

}  // namespace vkd
