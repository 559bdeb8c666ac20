// Memory that will soon be needed. It is fetched a few lines at a time between matrix products,
// during which the memory would else be idle.
class PrefetchQueue {
 public:
  // What does not fit in the queue is left out.
  void add(const float* from, Index size) {
    if (count_ == int(std::size(stretches_))) return;
    stretches_[count_++] = {from, size};
    lines_ += ceil_div(size, LINE);
  }

  void spread_over(Index turns) { lines_a_turn_ = ceil_div(lines_, turns); }

  void fetch_some() {
    for (Index left = lines_a_turn_; next_ < count_; ++next_, done_ = 0)
      for (; done_ < stretches_[next_].size; done_ += LINE) {
        if (!left--) return;
        prefetch(stretches_[next_].from + done_);
      }
  }

 private:
  static constexpr Index LINE = 16;
  struct { const float* from; Index size; } stretches_[256];
  int count_ = 0, next_ = 0;
  Index lines_ = 0, lines_a_turn_ = 0, done_ = 0;
};
