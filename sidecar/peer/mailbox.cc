#include "sidecar/peer/mailbox.h"

#include <algorithm>

namespace gradkeel {
namespace {

// Each part takes a system call to read, which costs more than copying one that is smaller than this.
constexpr size_t kLeastPartBytes = 4096;

constexpr size_t kDiscardBytes = size_t{64} << 10;

}  // namespace

PostedReceive::PostedReceive(int from, const Tag& of, std::vector<std::span<std::byte>> parts,
                             std::function<void()> on_over)
    : worker(from), tag(of), parts_(std::move(parts)), on_over_(std::move(on_over)) {
  for (const std::span<std::byte> part : parts_) bytes_left_ += part.size();
}

// The rest of an abandoned message must still be read, to get to the next frame.
std::span<std::byte> PostedReceive::next_space() {
  if (is_over()) {
    if (!payload_) payload_.emplace(kDiscardBytes);
    return {payload_->data(), std::min(bytes_left_, kDiscardBytes)};
  }
  for (; offset_ == parts_[part_].size(); offset_ = 0) ++part_;
  return parts_[part_].subspan(offset_);
}

size_t PostedReceive::read_from(ByteStream& stream) {
  std::unique_lock lock(writing_);
  while (bytes_left_ > 0) {
    const size_t count = stream.read_some(next_space());
    if (count == 0) return bytes_left_;
    offset_ += count;
    bytes_left_ -= count;
  }
  if (is_over()) return 0;
  state_.store(State::kArrived);
  lock.unlock();
  on_over_();
  return 0;
}

bool PostedReceive::abandon() {
  if (is_over()) return false;
  const std::scoped_lock lock(writing_);
  State expected = State::kWaiting;
  return state_.compare_exchange_strong(expected, State::kAbandoned);
}

void Mailbox::post(const std::shared_ptr<PostedReceive>& receive) {
  const Key key{receive->worker, receive->tag};
  const std::scoped_lock lock(mutex_);
  if (const auto early = messages_.lower_bound(key); early != messages_.end() && early->first == key) {
    receive->payload_ = std::move(early->second);
    receive->state_.store(PostedReceive::State::kArrived);
    messages_.erase(early);
  } else if (is_lost_(receive->worker, receive->tag.group)) {
    receive->abandon();
  } else {
    receives_.emplace(key, receive);
  }
}

void Mailbox::withdraw(PostedReceive& receive) {
  const std::scoped_lock lock(mutex_);
  receive.abandon();
  const auto [first, end] = receives_.equal_range({receive.worker, receive.tag});
  const auto found =
      std::find_if(first, end, [&](const auto& each) { return each.second.get() == &receive; });
  if (found != end) receives_.erase(found);
}

std::shared_ptr<PostedReceive> Mailbox::first_unmatched(const Key& key) const {
  const auto [first, end] = receives_.equal_range(key);
  const auto found = std::find_if(
      first, end, [](const auto& each) { return !each.second->is_claimed_ && !each.second->is_over(); });
  return found == end ? nullptr : found->second;
}

std::shared_ptr<BodyReader> Mailbox::claim(int worker, const FrameHeader& header) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<PostedReceive> receive = first_unmatched({worker, header.tag});
  if (!receive || header.bytes == 0 || header.bytes != receive->bytes_left_ ||
      header.bytes < (receive->parts_.size() - 1) * kLeastPartBytes) {
    return nullptr;
  }
  receive->is_claimed_ = true;
  return receive;
}

void Mailbox::put(int worker, const Tag& tag, Payload payload) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<PostedReceive> receive = first_unmatched({worker, tag});
  if (!receive) {
    messages_.emplace(Key{worker, tag}, std::move(payload));
    return;
  }
  receive->payload_ = std::move(payload);
  receive->state_.store(PostedReceive::State::kArrived);
  lock.unlock();
  receive->on_over_();
}

void Mailbox::abandon_lost() {
  std::vector<std::shared_ptr<PostedReceive>> abandoned;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, receive] : receives_) {
      if (is_lost_(receive->worker, receive->tag.group) && receive->abandon()) abandoned.push_back(receive);
    }
  }
  for (const auto& receive : abandoned) receive->on_over_();
}

void Mailbox::drop(uint64_t group) {
  abandon_lost();
  const std::scoped_lock lock(mutex_);
  std::erase_if(messages_, [&](const auto& entry) { return entry.first.second.group == group; });
}

}  // namespace gradkeel
