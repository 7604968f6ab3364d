package headrace.agent;

/** Where an agent's steps are. Every step is counted in exactly one. */
public record Delivery(long acknowledged, long waiting, long lost) {}
