"""The public port, and a front end for each API that clients speak."""

# Each is a `FrontEnd`, as `module:class`. The first shapes the errors of routes that none has.
FRONT_ENDS = (
    "proxy.api.openai:OpenAiApi",
    "proxy.api.anthropic:AnthropicApi",
    "proxy.api.sglang:SglangApi",
    "proxy.api.lightllm:LightLlmApi",
    "proxy.api.tokenize:TokenizeApi",
    "proxy.api.status:StatusApi",
)
