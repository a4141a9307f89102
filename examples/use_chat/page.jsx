import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";

// The server prints a link with the token. A real application uses its own session instead.
const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
const id = (sessionStorage.chatId ??= crypto.randomUUID());
const transport = new DefaultChatTransport({ api: "/agent/api/chat", headers });
const POLL_INTERVAL_MS = 3000;

/** Return the text for `error`, whose message is a JSON body if the request was refused. */
function formatError({ message }) {
  try {
    const problem = JSON.parse(message);
    return problem.code === "paused" ? "Not sent: your last request is still waiting." : problem.message;
  } catch {
    return `${message} Select Regenerate to retry.`;
  }
}

function Part({ part, onApproval }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (!isToolUIPart(part)) return null;
  return (
    <p>
      <code>
        {getToolName(part)} {JSON.stringify(part.input)}
      </code>{" "}
      {part.state === "approval-requested" ? (
        <>
          <button onClick={() => onApproval({ id: part.approval.id, approved: true })}>Approve</button>{" "}
          <button onClick={() => onApproval({ id: part.approval.id, approved: false })}>Deny</button>
        </>
      ) : (
        <small>{part.state}</small>
      )}
    </p>
  );
}

function Chat({ messages }) {
  const chat = useChat({
    id,
    messages,
    transport,
    resume: true,
    sendAutomaticallyWhen: (options) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
      lastAssistantMessageIsCompleteWithToolCalls(options),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName === "get_time_zone") {
        const output = Intl.DateTimeFormat().resolvedOptions().timeZone;
        chat.addToolOutput({ tool: toolName, toolCallId, output });
      }
    },
  });
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const { metadata, parts = [] } = chat.messages.findLast(({ role }) => role === "assistant") ?? {};
  const isPaused = metadata?.status === "paused";
  const needsUser =
    parts.some(({ state }) => state === "approval-requested") ||
    metadata?.questions.some((question) => question.prompt || question.is_client);
  const isWaiting = isPaused && !needsUser; // For another approver, a webhook or a timer.

  useEffect(() => {
    if (!isWaiting || isBusy) return;
    const timer = setInterval(chat.resumeStream, POLL_INTERVAL_MS);
    return () => clearInterval(timer);
  }, [isWaiting, isBusy, chat.resumeStream]);

  function sendMessage(formData) {
    chat.sendMessage({ text: formData.get("text") });
  }

  function stopTurn() {
    // The stream ends with the turn. During a write, the turn and its stream continue.
    fetch(`/agent/api/chat/${id}/stop`, { method: "POST", headers });
  }

  return (
    <main>
      {chat.messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, index) => (
            <Part key={index} part={part} onApproval={chat.addToolApprovalResponse} />
          ))}
        </article>
      ))}
      {isWaiting && <p role="status">Waiting for a decision or a result.</p>}
      {chat.error && <p role="alert">{formatError(chat.error)}</p>}
      <form action={sendMessage}>
        <input name="text" aria-label="Message" placeholder="Refund order A17" required />
        <button disabled={isBusy || isWaiting}>Send</button>
        <button type="button" disabled={!isBusy} onClick={stopTurn}>
          Stop
        </button>
        <button type="button" disabled={isBusy || isWaiting || !chat.messages.length} onClick={() => chat.regenerate()}>
          Regenerate
        </button>
      </form>
    </main>
  );
}

const root = createRoot(document.getElementById("root"));
fetch(`/agent/api/chat/${id}/messages`, { headers }).then(async (response) => {
  const body = await response.json();
  root.render(response.ok ? <Chat messages={body} /> : <p role="alert">{body.message}</p>);
});
