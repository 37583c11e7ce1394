// x is [batch, channel, time]. Each thread computes `each` elements, a workgroup's width apart.
void compute(int group) {
  for (int n = 0; n < {{ each }}; n++) {
    const int at = (group * {{ each }} + n) * THREADS + thread;
    const float x = load_x(at), alpha = load_alpha(at / x_size2 % x_size1);
    const float wave = exact_sin(alpha * x);
    store_out(at, x + wave * wave / (alpha + arg_floor));
  }
}
