// The scrolling area of a timeline. It stays at the end until the user scrolls away.

import { createButton, h } from "./dom.js";

const END_TOLERANCE_PX = 24;

export class TimelineScroller {
  isFollowing = true;
  content = h("div");
  #viewport = h("div.timeline-viewport", {}, this.content);
  #jumpButton = createButton("Jump to the end", () => this.setFollowing(true));
  #lastScrollTop = 0;
  element = h("div.timeline-scroller", {}, this.#viewport, this.#jumpButton);

  /** @param {AbortSignal} signal */
  constructor(signal) {
    this.#jumpButton.hidden = true;
    this.#viewport.addEventListener("scroll", () => {
      const { scrollTop } = this.#viewport;
      // Content that grows between a scroll and its event must not stop the following.
      if (this.#isAtEnd || scrollTop < this.#lastScrollTop) this.#setFollowingFlag(this.#isAtEnd);
      this.#lastScrollTop = scrollTop;
    });
    const observer = new ResizeObserver(() => this.setFollowing(this.isFollowing));
    observer.observe(this.content);
    observer.observe(this.#viewport);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  get #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#viewport;
    return scrollHeight - scrollTop - clientHeight <= END_TOLERANCE_PX;
  }

  /** @param {boolean} isFollowing */
  #setFollowingFlag(isFollowing) {
    this.isFollowing = this.#jumpButton.hidden = isFollowing;
  }

  /** @param {boolean} isFollowing */
  setFollowing(isFollowing) {
    this.#setFollowingFlag(isFollowing);
    if (isFollowing) this.#viewport.scrollTop = this.#viewport.scrollHeight;
  }

  /** Runs `change`, and keeps `anchor` at its offset on the screen. @param {() => Promise<void>} change @param {Element} anchor */
  async changeLayout(change, anchor) {
    const { top } = anchor.getBoundingClientRect();
    await change();
    this.#viewport.scrollTop += anchor.getBoundingClientRect().top - top;
    this.#setFollowingFlag(this.#isAtEnd);
  }
}
