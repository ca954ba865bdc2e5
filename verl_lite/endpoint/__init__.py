"""The HTTP server through which an agent that is written for OpenAI's or Anthropic's API talks to the policy."""
