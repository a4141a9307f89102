// The read-only parts of a decision card: what is asked and why, and what became of it.

import { createBadge, createTimestamp, escapeInvisible, formatJson, h } from "./dom.js";

/** @import { Arguments, CallProgress, EarlierApproval, Question, QuestionView } from "./question_types.js" */

// The text and the variant of each badge.
const BADGES_BY_KIND = {
  approval: ["needs approval", "warning"],
  unknown: ["outcome unknown", "danger"],
  prompt: ["needs an answer", "warning"],
  result: ["waits for its result", "info"],
  timer: ["sleeping", "info"],
};
const BADGES_BY_STATUS = {
  ran: ["done", "success"],
  failed: ["failed", "danger"],
  denied: ["denied", "danger"],
  not_started: ["did not run", "neutral"],
  unknown: ["outcome unknown", "danger"],
  pending: ["decided", "info"],
  running: ["running", "info"],
};
const BADGES_BY_ORIGIN = {
  user: ["from the user", "success"],
  trusted: ["from trusted input", "success"],
  untrusted: ["only in untrusted content", "danger"],
  model: ["written by the model", "warning"],
};
const DECISION_LABELS = { approve: "Approved", deny: "Denied", settle: "Settled", retry: "Allowed to run again", deliver: "Result supplied" };
const NEXT_QUESTION_TEXTS = {
  approval: "It has not run, and needs approval again on a new card.",
  unknown: "It may or may not have taken effect, so a new card asks what happened.",
  deferred: "It started.",
};
const NAME_LIST_FORMAT = new Intl.ListFormat("en");
// The part of a reason that tells a tool's developer how to declare its capabilities.
const DEVELOPER_HINT_PATTERN = / \(the default for effect=[^()]*; needs= narrows it\)/;

/** @param {Question} question */
const formatReason = ({ reason }) => reason.replace(DEVELOPER_HINT_PATTERN, "");

/** @param {Question} question */
export function getQuestionKind(question) {
  if (question.type !== "deferred") return question.type;
  return question.prompt ? "prompt" : question.is_timer ? "timer" : "result";
}

/** Returns the text and the variant of the badge of `view`. @param {QuestionView} view */
export function getStatusBadge({ question, progress }) {
  if (!progress) return BADGES_BY_KIND[getQuestionKind(question)];
  if (progress.status === "asked_again") return BADGES_BY_KIND[getQuestionKind(progress.next_question ?? question)];
  return question.type === "unknown" && progress.status === "unknown" ? ["decided", "success"] : BADGES_BY_STATUS[progress.status];
}

/** @param {QuestionView} view */
export function createHeading(view) {
  const { tool, sensitive, path = [] } = view.question;
  const [text, variant] = getStatusBadge(view);
  return [
    h("h2.tool", {}, escapeInvisible(tool)),
    createBadge(text, variant),
    sensitive && createBadge("sensitive", "danger"),
    path.length > 1 && h("span.muted", {}, path.join(" › ")),
  ];
}

/** Shows where the values of the argument `name` appear. @param {Question} question @param {string} name */
function createProvenanceMarks({ provenance = [], args }, name) {
  const items = provenance.filter(({ argument }) => argument === name || argument.startsWith(`${name}.`));
  return items.map(({ value, origin, source }) => {
    const [text, variant] = BADGES_BY_ORIGIN[origin];
    const isWholeValue = items.length === 1 && String(args[name]).startsWith(value);
    return h("span.provenance", {}, createBadge(text, variant), escapeInvisible([!isWholeValue && value, source].filter(Boolean).join(", in ")));
  });
}

/** Lists the arguments that ran or will run, with each difference from those that were asked about. @param {QuestionView} view */
function createArguments({ question, progress, decisions, is_open, earlier_approvals }) {
  // The arguments are left out if they only repeat the prompt, as those of ask_user do.
  if (question.prompt && Object.values(question.args).every((value) => value === question.prompt)) return null;
  const args = progress?.next_question?.args ?? progress?.args ?? decisions.at(-1)?.args ?? question.args;
  const formatValue = (/** @type {Arguments} */ source, /** @type {string} */ name) =>
    Object.hasOwn(source, name) ? formatJson(source[name], 2) : "(left out)";
  const askedArgs = earlier_approvals.findLast(({ is_same_call }) => is_same_call)?.args ?? question.args;
  const rows = Object.keys({ ...askedArgs, ...args }).map((name) => {
    const [text, askedText] = [formatValue(args, name), formatValue(askedArgs, name)];
    const value = text === askedText ? text : [h("ins", {}, text), " was ", h("del", {}, askedText)];
    return [h("dt", {}, escapeInvisible(name)), h("dd", {}, value, is_open && createProvenanceMarks(question, name))];
  });
  return rows.length > 0 && h("dl.args", {}, rows);
}

/** @param {QuestionView} view */
function createOrigin({ request, requested_by, model_text }) {
  const rows = [
    [requested_by ? `${requested_by} asked` : "Request", request],
    ["The model said", model_text],
  ].flatMap(([label, text]) => (text ? [h("dt", {}, escapeInvisible(label)), h("dd", {}, escapeInvisible(text))] : []));
  return rows.length > 0 && h("dl.origin", {}, rows);
}

/** Shows why a person is asked, and until when. @param {Question} question */
function createCause(question) {
  const { taint = [], prompt, idempotency_key, expires_at, deadline, is_timer } = question;
  const reason = formatReason(question);
  const unnamedSources = taint.filter((source) => !reason.includes(source));
  return [
    taint.length > 0
      ? h("div.taint", {}, h("strong", {}, "Written after reading untrusted content"), [reason, ...unnamedSources].map((text) => h("p", {}, escapeInvisible(text))))
      : !prompt && !is_timer && h(question.type === "unknown" ? "p" : "p.muted", {}, escapeInvisible(reason)),
    idempotency_key && h("p.muted", {}, "Look it up by the idempotency key ", h("code", {}, idempotency_key)),
    expires_at && h("p.muted", {}, "Counts as denied from ", createTimestamp(expires_at)),
    deadline && h("p.muted", {}, is_timer ? "Continues at " : "Waits until ", createTimestamp(deadline)),
  ];
}

/** @param {Question} question */
function createVoteList({ approval_count = 1, approved_by = [] }) {
  const names = approved_by.map(escapeInvisible).join(", ");
  return approval_count > 1 && h("p.votes", {}, h("strong", {}, `${approved_by.length} of ${approval_count} approvals`), names && `: ${names}`);
}

/** @param {EarlierApproval} approval */
function describeEarlierApproval({ is_same_call, args, decisions, progress }) {
  const names = decisions.map(({ by }) => by || "someone");
  const { type, reason, args: editedArgs } = decisions[decisions.length - 1];
  if (is_same_call) {
    const voidedNames = names.slice(0, -1).filter((name) => name !== names.at(-1));
    return `Edited by ${names.at(-1)}${voidedNames.length ? `, which voided the approval by ${NAME_LIST_FORMAT.format(voidedNames)}` : ""}.`;
  }
  const call = formatJson(progress.args ?? editedArgs ?? args);
  if (type === "deny") return `Denied earlier by ${names.at(-1)}${reason && ` (${reason})`}: ${call}`;
  return `Approved earlier by ${NAME_LIST_FORMAT.format(editedArgs ? names.slice(-1) : names)}: ${call}. ${progress.status === "ran" ? "It ran. " : ""}${progress.content}`;
}

/** Warns that the call was edited or denied, or may repeat an effect. @param {QuestionView} view */
function createHistoryWarning({ question, earlier_approvals }) {
  const isRepeat = question.causes?.includes("doubt");
  const lines = earlier_approvals.map((approval) => h("p", {}, escapeInvisible(describeEarlierApproval(approval))));
  return (isRepeat || lines.length > 0) && h("div.history-warning", {}, isRepeat && h("strong", {}, "This may repeat an earlier call"), lines);
}

/** @param {QuestionView} view */
export const createDetails = (view) => [
  view.question.prompt && h("p.prompt", {}, escapeInvisible(view.question.prompt)),
  createArguments(view),
  view.is_open && createHistoryWarning(view),
  view.is_open && createVoteList(view.question),
];

/** @param {QuestionView} view */
export const createContext = (view) => [createOrigin(view), view.is_open && createCause(view.question)];

/** @param {QuestionView} view */
function describeDecision({ question, decisions }) {
  const decision = decisions.at(-1);
  const isVote = decision?.type === "approve" && !decision.args;
  const names = isVote ? [...new Set([...(question.approved_by ?? []), decision.by])] : [decision?.by ?? ""];
  if (!decision || (isVote && names.length < (question.approval_count ?? 1))) return "Closed without a decision";
  if (decision.by === "expiry") return "Expired, and counted as denied";
  const label = decision.args ? "Edited and approved" : question.prompt ? "Answered" : DECISION_LABELS[decision.type];
  return escapeInvisible(`${label}${decision.by && ` by ${NAME_LIST_FORMAT.format(names)}`}${decision.reason && `: ${decision.reason}`}`);
}

/** @param {QuestionView} view @param {CallProgress} progress */
function describeProgress({ question, decisions }, { status, content, next_question }) {
  const decisionType = decisions.at(-1)?.type;
  const isExecution = decisionType === "approve" || decisionType === "retry";
  switch (status) {
    case "ran": return isExecution ? `It ran. ${content}` : `Result: ${content}`;
    case "failed": return `It failed. ${content}`;
    case "denied":
    case "not_started": return content || "It did not run.";
    case "running": return "It is running.";
    case "pending": return isExecution ? "It has not run yet." : "The turn has not continued yet.";
    case "asked_again": return next_question ? `${NEXT_QUESTION_TEXTS[next_question.type]} ${formatReason(next_question)}` : "";
    case "unknown":
      if (question.type !== "unknown") return "It started, and may or may not have taken effect.";
      return decisionType === "retry" ? "Nothing ran. The model may make this call again." : "The model is told what happened.";
  }
}

/** Shows who decided, and how the call ended. @param {QuestionView} view @param {CallProgress} progress @param {string} notice */
export function createOutcome(view, progress, notice) {
  const decidedAt = view.decisions.at(-1)?.at;
  return h(
    "div.outcome",
    {},
    notice && h("p.error", { role: "alert" }, notice),
    h("p", {}, h("strong", {}, describeDecision(view)), decidedAt && h("span.muted", {}, " · ", createTimestamp(decidedAt, { timeStyle: "short" }))),
    h("p.result", {}, escapeInvisible(describeProgress(view, progress))),
  );
}
