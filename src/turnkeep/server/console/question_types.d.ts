// The API's representation of a question. `question_views.py` describes the fields.

export type Arguments = Record<string, unknown>;

export interface ValueOrigin {
  argument: string;
  value: string;
  origin: "user" | "trusted" | "untrusted" | "model";
  source?: string;
}

export interface Question {
  type: "approval" | "unknown" | "deferred";
  id: string;
  tool: string;
  args: Arguments;
  reason: string;
  path?: string[];
  causes?: string[];
  missing?: string[];
  taint?: string[];
  provenance?: ValueOrigin[];
  sensitive?: boolean;
  expires_at?: number | null;
  approval_count?: number;
  approved_by?: string[];
  idempotency_key?: string;
  prompt?: string | null;
  schema?: Record<string, unknown> | null;
  deadline?: number | null;
  is_timer?: boolean;
}

export interface Decision {
  type: "approve" | "deny" | "settle" | "retry" | "deliver";
  by: string;
  at: number;
  args: Arguments | null;
  reason: string;
}

export interface CallProgress {
  status: "ran" | "failed" | "denied" | "not_started" | "unknown" | "pending" | "running" | "asked_again";
  args: Arguments | null;
  content: string;
  next_question: Question | null;
}

export interface EarlierApproval {
  is_same_call: boolean;
  args: Arguments;
  decisions: Decision[];
  progress: CallProgress;
}

export interface QuestionView {
  question: Question;
  title: string;
  asked_at: number;
  request: string;
  requested_by: string;
  model_text: string;
  parameters: Record<string, unknown> | null;
  is_open: boolean;
  is_blocking: boolean;
  decisions: Decision[];
  progress: CallProgress | null;
  actions: ("approve" | "edit" | "deny" | "settle" | "retry" | "resolve" | "fail")[];
  restriction: string;
  earlier_approvals: EarlierApproval[];
}
