# The default config. Every default is in the schema: see docs/config.md, or print them with `--cfg job`.
{}
