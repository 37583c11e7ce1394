// NVIDIA saves registers by issuing some loads only after it has used others, and so waits for memory several times.
// A sum that starts from `after_awaited` depends on every value given to `await`, whose loads then overlap.
uint awaited = 0u;
void await(float value) { awaited |= floatBitsToUint(value) & HIDDEN_ZERO; }
float after_awaited(float start) { return uintBitsToFloat(floatBitsToUint(start) | awaited); }
