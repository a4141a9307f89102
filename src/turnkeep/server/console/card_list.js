// A list of cards in which nothing moves: a new card is appended, and only the user removes one.

import { suspendClicks } from "./card_frame.js";
import { h } from "./dom.js";

/**
 * @typedef {object} Card
 * @property {import("./card_frame.js").CardFrame} frame
 * @property {boolean} isOpen Whether it still waits for someone.
 * @property {boolean} isFinal Whether it can no longer change.
 * @property {boolean} [hasNotice] Whether it reports that the user's own input was not recorded.
 * @property {() => Promise<void>} refresh Loads its current state.
 */

/**
 * An item of a listing. `version` changes when the card must be refreshed.
 * @typedef {{key: string, version?: unknown, createCard: () => Promise<Card>}} Entry
 */

export class CardList {
  node = h("div.stack");
  #sortSign;
  /** @type {Map<string, {card: Card, version: unknown}>} */
  #itemsByKey = new Map();
  /** @type {Promise<unknown>} */
  #lastUpdate = Promise.resolve();

  /** @param {{isNewestFirst?: boolean}} [options] The order of the cards that one update adds. */
  constructor({ isNewestFirst = false } = {}) {
    this.#sortSign = isNewestFirst ? -1 : 1;
  }

  get cards() {
    return [...this.#itemsByKey.values()].map(({ card }) => card);
  }

  /** @param {Entry} entry */
  hasEntry(entry) {
    return this.#itemsByKey.has(entry.key);
  }

  /**
   * Appends a card for each new one of `entries`, and refreshes the cards that may have changed.
   * @param {Entry[]} entries
   */
  updateCards(entries) {
    const update = this.#lastUpdate.then(() => this.#applyEntries(entries));
    this.#lastUpdate = update.catch(() => {});
    return update;
  }

  /** @param {Entry[]} entries */
  async #applyEntries(entries) {
    const entriesByKey = new Map(entries.map((entry) => [entry.key, entry]));
    const refreshes = [...this.#itemsByKey].map(async ([key, item]) => {
      const entry = entriesByKey.get(key);
      item.card.frame.updateAge();
      const isCurrent = entry ? item.card.isOpen && entry.version === item.version : item.card.isFinal;
      if (!isCurrent) await item.card.refresh();
      item.version = entry?.version;
    });
    const newEntries = [...entriesByKey.values()].filter((entry) => !this.hasEntry(entry));
    await Promise.all([...refreshes, this.#appendCards(newEntries)]);
  }

  /** A card is complete before it is appended, so that it does not grow later. @param {Entry[]} entries */
  async #appendCards(entries) {
    const items = await Promise.all(entries.map(async (entry) => ({ ...entry, card: await entry.createCard() })));
    // A listing is in the order of update, which a vote changes.
    items.sort((first, second) => this.#sortSign * (first.card.frame.since - second.card.frame.since));
    for (const { key, version, card } of items) {
      if (this.#itemsByKey.has(key)) continue;
      this.#itemsByKey.set(key, { card, version });
      this.node.append(card.frame.node);
    }
  }

  /** Removes the cards that are no longer open, and that `shouldRemove` accepts. @param {(card: Card) => boolean} shouldRemove */
  removeClosedCards(shouldRemove = () => true) {
    for (const [key, { card }] of this.#itemsByKey) {
      if (card.isOpen || !shouldRemove(card)) continue;
      this.#itemsByKey.delete(key);
      card.frame.node.remove();
      suspendClicks(document);
    }
  }
}
