from attn_dispatch.cli import main

main()
