from vllm_calib.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
