// What `/api` answers. Times are RFC 3339, on the store's clock.

interface JobStatus {
  name: string;
  host: string | null;
  schedule: string;
  timezone: string;
  state: string;
  next: string | null;
  last_outcome: string | null;
  last_finished_at: string | null;
  last_success_at: string | null;
  recent: string[];
  running: { node: string; tick: string; attempt: number; fencing_token: number; started_at: string } | null;
  paused: { by: string; reason: string | null } | null;
  waiting: number;
  nodes_disagree: boolean;
}

interface NodeStatus {
  name: string;
  state: string;
  alive: boolean;
  version: string;
  labels: string[];
  jobs: number;
  job_list: string;
  running: number;
  started_at: string;
  last_seen_at: string;
}

interface HistoryRow {
  job: string;
  tick: string;
  attempt: number | null;
  outcome: string;
  node: string | null;
  fencing_token: number | null;
  started_at: string | null;
  finished_at: string;
  exit_code: number | null;
  reason?: string;
  count?: number;
  requested_by?: string;
}

interface Answers {
  jobs: {
    namespace: string;
    now: string;
    can_act: boolean;
    counts: Record<string, number>;
    total: number;
    jobs: JobStatus[];
    nodes: NodeStatus[];
  };
  job: {
    now: string;
    records: [JobStatus, ...JobStatus[]];
    description: string;
    upcoming: string[];
    actions: { at: string; by: string; what: string }[];
    history: HistoryRow[];
  };
  output: { text: string | null };
  timeline: { now: string; nodes: NodeStatus[]; attempts: HistoryRow[]; running: JobStatus[]; complete: boolean };
  actions: { tick: string | null; warning: string | null };
}
