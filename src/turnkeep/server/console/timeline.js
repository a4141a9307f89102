// The collapsible tree of a conversation. It loads each node's children on demand, from the end.

import { createHandler, escapeInvisible, h, setChildren } from "./dom.js";
import { createRowCells, hasMessageText, resolveStatus } from "./timeline_row.js";

/** @typedef {import("./timeline_row.js").TimelineNode} TimelineNode */
/** @typedef {{nodes: TimelineNode[], earlier_count: number}} NodePage */
/** @typedef {{node: number, kind: "text" | "notice" | "progress", text: string, is_continued?: boolean}} LiveText */

/**
 * @typedef {object} TimelineOptions
 * @property {string} label The accessible name of the list.
 * @property {(query: {parent: number, before?: number, limit: number}) => Promise<NodePage>} fetchPage
 * @property {(id: number) => void} onSelect
 * @property {(change: () => Promise<void>, anchor: Element) => Promise<void>} changeLayout Runs a
 *   change that the user asked for, and keeps `anchor` where it is.
 * @property {HTMLElement} errorLine
 * @property {boolean} [isFlat] Whether the nodes are search results, which do not expand.
 */

const ROOT_ID = 0;
const TURN_PAGE_SIZE = 30;
const PAGE_SIZE = 100;
const MAX_FOLLOWED_CHILDREN = 300;
const MAX_PROGRESS_CHARS = 20_000;
// How many of the last nodes that have children are expanded at first, at each level.
const INITIAL_EXPANDED_COUNT = 3;

/** The elements of one node, and which of its children are loaded. */
class NodeView {
  /** The loaded children, which are always the last ones. @type {NodeView[]} */
  children = [];
  depth = -1;
  earlierCount = 0;
  isLoaded = false;
  isExpanded = false;
  renderedStatus = "";
  /** @type {Partial<Record<LiveText["kind"], HTMLElement>>} */
  liveElements = {};
  toggle = h("button.row-toggle", { type: "button", tabindex: -1 });
  row = h("button.row", { type: "button" });
  text = h("div.message-text");
  result = h("div.row-result");
  body = h("div.node-body", {}, this.text, this.result);
  earlierButton = h("button.quiet.earlier", { type: "button", hidden: true });
  list = h("ol");
  childArea = h("div.node-children", { hidden: true }, this.earlierButton, this.list);
  item = h("li.node", {}, h("div.node-header", {}, this.toggle, this.row), this.body, this.childArea);

  /** @param {TimelineNode} node @param {NodeView} [parent] */
  constructor(node, parent) {
    this.node = node;
    this.parent = parent;
    if (parent) this.depth = parent.depth + 1;
    /** @type {NodeView | undefined} */
    this.turn = node.kind === "turn" ? this : parent?.turn;
  }
}

export class Timeline {
  /** @type {Map<number, NodeView>} */
  #views = new Map();
  /** The latest streamed version of each node, which can be newer than a page in flight. @type {Map<number, TimelineNode>} */
  #streamedNodes = new Map();
  #root = new NodeView({ id: ROOT_ID, parent: ROOT_ID, kind: "conversation", name: "", status: "", at: 0, start: 0, position: 0 });
  #conversationStatus = "";
  #selectedId = ROOT_ID;
  #options;

  /** @param {TimelineOptions} options */
  constructor(options) {
    this.#options = options;
    this.#views.set(ROOT_ID, this.#root);
    this.#root.list.ariaLabel = options.label;
    this.#root.childArea.hidden = false;
    this.#addEarlierHandler(this.#root);
    this.element = h("div.timeline", { onkeydown: (event) => this.#moveFocus(event) }, this.#root.childArea);
  }

  get isEmpty() {
    return !this.#root.children.length;
  }

  /** Loads the last page, and expands its last nodes. */
  async loadEnd() {
    await this.#expandRecursively(this.#root);
  }

  /** @param {string} status The conversation's status, on which that of each running node depends. */
  setConversationStatus(status) {
    this.#conversationStatus = status;
    for (const view of this.#views.values()) {
      if (view !== this.#root && resolveStatus(view.node, status) !== view.renderedStatus) this.#renderNode(view);
    }
  }

  /** Marks the row whose details are shown, and returns it if it is loaded. @param {number} id */
  selectNode(id) {
    this.#views.get(this.#selectedId)?.row.removeAttribute("aria-current");
    this.#selectedId = id;
    const row = this.#views.get(id)?.row;
    row?.setAttribute("aria-current", "true");
    return row;
  }

  /**
   * Adds or updates `nodes`, which are in the order of their ids.
   * @param {TimelineNode[]} nodes @param {boolean} isFollowing Whether rows far from the end may be unloaded.
   */
  applyNodes(nodes, isFollowing) {
    /** @type {Set<NodeView>} */
    const parents = new Set();
    for (const node of nodes) {
      this.#streamedNodes.set(node.id, node);
      const view = this.#views.get(node.id);
      const parent = this.#views.get(node.parent);
      if (view && node.position >= view.node.position) {
        view.node = node;
        this.#renderNode(view);
      } else if (!view && parent?.isLoaded && node.id > (parent.children.at(-1)?.node.id ?? 0)) {
        // The node is new, so the stream brings all of its children.
        const newView = this.#appendChild(parent, node);
        newView.isLoaded = true;
        this.#setExpanded(newView, true);
      }
      if (parent) parents.add(parent);
    }
    for (const parent of parents) {
      if (isFollowing) this.#unloadEarlierChildren(parent);
      this.#updateScale(parent.turn);
    }
  }

  /** @param {LiveText} liveText */
  applyLiveText({ node, kind, text, is_continued }) {
    const view = this.#views.get(node);
    if (!view || view.node.end != null) return;
    const element = (view.liveElements[kind] ??= view.body.appendChild(h("div.live-text", { "data-kind": kind })));
    if (kind === "progress") element.textContent = `${is_continued ? element.textContent : ""}${text}`.slice(-MAX_PROGRESS_CHARS);
    else if (is_continued) element.append(text);
    else setChildren(element, text);
  }

  /** @param {NodeView} view */
  async #expandRecursively(view) {
    await this.#loadChildren(view);
    this.#setExpanded(view, true);
    if (this.#options.isFlat || view.depth > 1) return;
    const parents = view.children.filter(({ node }) => node.child_count || node.end == null).slice(-INITIAL_EXPANDED_COUNT);
    await Promise.all(parents.map((child) => this.#expandRecursively(child)));
  }

  /** Loads the page of children that precedes the loaded ones. @param {NodeView} view */
  async #loadChildren(view) {
    const { id } = view.node;
    const before = view.children[0]?.node.id;
    const limit = id === ROOT_ID && !this.#options.isFlat ? TURN_PAGE_SIZE : PAGE_SIZE;
    const page = id === ROOT_ID || view.node.child_count ? await this.#options.fetchPage({ parent: id, before, limit }) : null;
    if (view.children[0]?.node.id !== before) return; // Another change of the loaded range came first.
    const newViews = (page?.nodes ?? []).map((node) => this.#createView(view, node));
    view.children.unshift(...newViews);
    view.list.prepend(...newViews.map(({ item }) => item));
    if (!view.isLoaded) {
      const lastId = view.children.at(-1)?.node.id ?? 0;
      for (const node of this.#streamedNodes.values()) if (node.parent === id && node.id > lastId) this.#appendChild(view, node);
    }
    view.isLoaded = true;
    this.#setEarlierCount(view, page?.earlier_count ?? 0);
    this.#updateScale(view.turn);
  }

  /** @param {NodeView} view */
  #unloadEarlierChildren(view) {
    const removedViews = view.children.splice(0, view.children.length - MAX_FOLLOWED_CHILDREN);
    this.#setEarlierCount(view, view.earlierCount + removedViews.length);
    for (const removedView of removedViews) {
      removedView.item.remove();
      this.#views.delete(removedView.node.id);
      removedViews.push(...removedView.children);
    }
  }

  /** @param {NodeView} view @param {number} count */
  #setEarlierCount(view, count) {
    view.earlierCount = count;
    view.earlierButton.hidden = !count;
    view.earlierButton.textContent = `Show earlier (${count.toLocaleString()})`;
  }

  /** @param {NodeView} view */
  #addEarlierHandler(view) {
    const { errorLine, changeLayout } = this.#options;
    view.earlierButton.onclick = createHandler(errorLine, () => changeLayout(() => this.#loadChildren(view), view.children[0].item));
  }

  /** @param {NodeView} parent @param {TimelineNode} node */
  #appendChild(parent, node) {
    const view = this.#createView(parent, node);
    parent.children.push(view);
    parent.list.append(view.item);
    return view;
  }

  /** @param {NodeView} parent @param {TimelineNode} pageNode */
  #createView(parent, pageNode) {
    const streamedNode = this.#streamedNodes.get(pageNode.id);
    const view = new NodeView(streamedNode && streamedNode.position > pageNode.position ? streamedNode : pageNode, parent);
    const { errorLine, changeLayout, onSelect } = this.#options;
    const toggleChildren = async () => {
      if (!view.isLoaded) await this.#loadChildren(view);
      this.#setExpanded(view, !view.isExpanded);
    };
    this.#views.set(pageNode.id, view);
    view.item.style.setProperty("--depth", String(view.depth));
    view.row.onclick = () => onSelect(pageNode.id);
    view.toggle.onclick = createHandler(errorLine, () => changeLayout(toggleChildren, view.row));
    if (pageNode.id === this.#selectedId) view.row.ariaCurrent = "true";
    this.#addEarlierHandler(view);
    this.#renderNode(view);
    return view;
  }

  /** @param {NodeView} view @param {boolean} isExpanded */
  #setExpanded(view, isExpanded) {
    view.isExpanded = isExpanded;
    view.childArea.hidden = !isExpanded;
    view.toggle.ariaExpanded = String(isExpanded);
    // The answer of an expanded turn is among its children.
    view.result.hidden = isExpanded && view.node.kind === "turn";
  }

  /** @param {NodeView} view */
  #renderNode(view) {
    const { node, item, toggle, liveElements } = view;
    const status = (view.renderedStatus = resolveStatus(node, this.#conversationStatus));
    Object.assign(item.dataset, { kind: node.kind, status, role: node.kind === "turn" ? "user" : node.name });
    toggle.disabled = !node.child_count || Boolean(this.#options.isFlat);
    toggle.ariaHidden = String(toggle.disabled);
    toggle.ariaLabel = `Children of ${node.name}`;
    toggle.ariaExpanded = String(view.isExpanded);
    setChildren(view.row, createRowCells(node, status, view.parent?.node, view.parent?.turn?.node));
    setText(view.text, hasMessageText(node) ? (node.text ?? "") : "");
    setText(view.result, node.kind === "turn" ? (node.result ?? "") : escapeInvisible(node.result ?? ""));
    // What a cancelled model call streamed stays, since no record replaces it.
    if (node.end != null && (status !== "no response" || node.text)) {
      liveElements.text?.remove();
      liveElements.progress?.remove();
    }
  }

  /** Scales the duration bars of `turn` to the time span of its loaded children. @param {NodeView} [turn] */
  #updateScale(turn) {
    if (!turn?.children.length) return;
    const start = turn.earlierCount ? Math.min(...turn.children.map(({ node }) => node.start)) : 0;
    const span = Math.max(getLatestTime(turn) - start, 0.001);
    turn.item.style.setProperty("--scale-start", String(start));
    // An open node gets the last tenth.
    turn.item.style.setProperty("--scale-span", String(turn.node.end == null ? span * 1.1 : span));
  }

  /** Moves between rows with the up and down arrows, and collapses or expands with the others. @param {KeyboardEvent} event */
  #moveFocus(event) {
    const view = this.#views.values().find(({ row }) => row === event.target);
    if (!view || !event.key.startsWith("Arrow") || event.altKey || event.metaKey) return;
    event.preventDefault();
    if (event.key === "ArrowUp" || event.key === "ArrowDown") {
      const rows = [...this.element.querySelectorAll("button")].filter((button) => button.tabIndex >= 0 && button.checkVisibility());
      rows[rows.indexOf(view.row) + (event.key === "ArrowUp" ? -1 : 1)]?.focus();
    } else if (!view.toggle.disabled && view.isExpanded === (event.key === "ArrowLeft")) {
      view.toggle.click();
    } else if (event.key === "ArrowLeft") {
      view.parent?.row.focus();
    }
  }
}

/** Returns the latest running time among `view` and its loaded descendants. @param {NodeView} view @returns {number} */
const getLatestTime = ({ node, children }) => children.reduce((latest, child) => Math.max(latest, getLatestTime(child)), node.end ?? node.start);

/** Sets the text of `element` only if it differs, which keeps the user's selection. @param {HTMLElement} element @param {string} text */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
