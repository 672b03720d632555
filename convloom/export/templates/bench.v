// Loads each Program through the registers, streams samples through the core, and compares its results with those of
// convloom's numpy model. It prints PASS, or stops with $fatal. In this folder:
//
//     $ iverilog -o bench {{ top }}_tb.v {{ top }}.v && vvp bench
//     $ verilator --binary --top-module {{ top }}_tb {{ top }}_tb.v {{ top }}.v && obj_dir/V{{ top }}_tb
/* verilator lint_off WIDTH */
module {{ top }}_tb;
{% for register in registers.values() %}
  localparam {{ register.name | upper }} = 'h{{ "%02x" % register.offset }};
{% endfor %}
  localparam BASE = 'h10000000, MEMORY_BYTES = {{ memory_bytes }};

  reg clk = 0, rst = 1;
  always #5 clk = !clk;
{% for port in ports %}
  {{ "reg" if port.driven else "wire" }} [{{ port.width - 1 }}:0] {{ port.name }}{{ " = 0" if port.driven else "" }};
{% endfor %}
  {{ top }} core (
{% for port in ports %}
    .{{ port.name }}({{ port.name }}),
{% endfor %}
    .clk(clk), .rst(rst)
  );

  // Each is a last flag, a bit for each byte that counts, and a word.
  reg [36:0] vectors [0:{{ vector_count - 1 }}];
  initial $readmemh("{{ top }}_tb.hex", vectors);

  reg [63:0] cycles = 0;
  always @(posedge clk) begin
    cycles <= cycles + 1;
    if (cycles == 64'd{{ patience }}) $fatal(1, "FAIL: the core is stuck");
  end

  // Tasks begin and end on a falling edge, which keeps them out of races with the core.
  reg [31:0] value;
  task access(input write, input [11:0] offset, input [31:0] word);
    begin
{% if bus == "axi" %}
      {s_axil_awaddr, s_axil_araddr, s_axil_wdata} = {offset, offset, word};
      {s_axil_wstrb, s_axil_bready, s_axil_rready} = ~0;
      {s_axil_awvalid, s_axil_wvalid, s_axil_arvalid} = {write, write, !write};
      while (!s_axil_awready && !s_axil_arready) @(negedge clk);
      @(negedge clk) {s_axil_awvalid, s_axil_wvalid, s_axil_arvalid} = 0;
      while (!s_axil_bvalid && !s_axil_rvalid) @(negedge clk);
      if ((write ? s_axil_bresp : s_axil_rresp) !== 0) $fatal(1, "FAIL: register %h refused", offset);
      value = s_axil_rdata;
      @(negedge clk);
{% else %}
      {s_wb_adr, s_wb_dat_w, s_wb_we} = {offset[11:2], word, write};
      {s_wb_sel, s_wb_cyc, s_wb_stb} = ~0;
      while (!s_wb_ack && !s_wb_err) @(negedge clk);
      if (s_wb_err !== 0) $fatal(1, "FAIL: register %h refused", offset);
      value = s_wb_dat_r;
      @(negedge clk) {s_wb_cyc, s_wb_stb} = 0;
{% endif %}
    end
  endtask

{% if memory_bytes %}
  localparam BEAT_BYTES = {{ port_bytes }}, LOW_BITS = $clog2(BEAT_BYTES);
  reg [8 * BEAT_BYTES - 1:0] memory [BASE / BEAT_BYTES:(BASE + MEMORY_BYTES) / BEAT_BYTES - 1];
  integer at;
  initial for (at = BASE / BEAT_BYTES; at < (BASE + MEMORY_BYTES) / BEAT_BYTES; at = at + 1) memory[at] = 0;
{% if bus == "axi" %}
  reg [31 - LOW_BITS:0] write_at = 0, read_at = 0;
  reg [8:0] unread = 0;
  always @(posedge clk) begin
    m_axi_awready <= m_axi_awvalid && !m_axi_awready && !m_axi_wready;
    if (m_axi_awready) {write_at, m_axi_wready} <= {m_axi_awaddr[31:LOW_BITS], 1'b1};
    if (m_axi_bready) m_axi_bvalid <= 0;
    if (m_axi_wvalid && m_axi_wready) begin
      memory[write_at] <= m_axi_wdata;
      write_at <= write_at + 1;
      if (m_axi_wlast) {m_axi_wready, m_axi_bvalid} <= 2'b01;
    end
    m_axi_arready <= m_axi_arvalid && !m_axi_arready && unread == 0;
    if (m_axi_arready) {read_at, unread} <= {m_axi_araddr[31:LOW_BITS], m_axi_arlen + 9'd1};
    if (m_axi_rready || !m_axi_rvalid) begin
      m_axi_rvalid <= unread != 0;
      if (unread != 0) begin
        {m_axi_rdata, m_axi_rlast} <= {memory[read_at], unread == 1};
        {read_at, unread} <= {read_at + 1'b1, unread - 9'd1};
      end
    end
  end
{% else %}
  always @(posedge clk) begin
    m_wb_ack <= m_wb_cyc && m_wb_stb && !m_wb_ack;
    if (m_wb_stb) m_wb_dat_r <= memory[m_wb_adr];
    if (m_wb_ack && m_wb_we) memory[m_wb_adr] <= m_wb_dat_w;
  end
{% endif %}

{% endif %}
{% set status = registers.status %}
  integer state, room, word;
  task poll;
    begin
      access(0, STATUS, 0);
      state = value[{{ status.layout["state"].offset }} +: {{ status.layout["state"].width }}];
      room = value[{{ status.layout["room"].offset }} +: {{ status.layout["room"].width }}];
      if (state > {{ ready }}) $fatal(1, "FAIL: the core's state is %0d", state);
    end
  endtask

  // The streams move the vectors from `sent` and `checked` up to their ends.
  integer sent = 0, send_end = 0, checked = 0, check_end = 0;
  wire [36:0] wanted = vectors[checked];
  wire [31:0] mask = { {8{wanted[35]}}, {8{wanted[34]}}, {8{wanted[33]}}, {8{wanted[32]}} };
  integer first_frame = 0, first_result = 0;
  always @(posedge clk) begin
    if (s_axis_tready || !s_axis_tvalid) begin
      s_axis_tvalid <= sent >= first_frame && sent < send_end;
      if (sent < first_frame) sent <= first_frame;
      else if (sent < send_end) begin
        {s_axis_tlast, s_axis_tkeep, s_axis_tdata} <= vectors[sent];
        sent <= sent + 1;
      end
    end
    m_axis_tready <= cycles % 3 != 0;
    if (checked < first_result) checked <= first_result;
    if (m_axis_tvalid && m_axis_tready) begin
      if (checked == check_end || m_axis_tuser !== 0 || m_axis_tlast !== wanted[36]
          || (m_axis_tdata & mask) !== (wanted[31:0] & mask))
        $fatal(1, "FAIL: vector %0d is %h, and the core gave %h", checked, wanted[31:0], m_axis_tdata);
      checked <= checked + 1;
    end
  end

  task run(input integer words, input integer frames, input integer results, input integer stop);
    begin
      access(1, CONTROL, {{ registers.control.mask("reset") }});
      poll;
      while (value & {{ status.mask("resetting") }}) poll;
{% if memory_bytes %}
      access(1, MEMORY_BASE, BASE);
      access(1, MEMORY_SIZE, MEMORY_BYTES);
{% endif %}
      for (word = words; word < frames; word = word + 1) begin
        while (room == 0) poll;
        access(1, PROGRAM, vectors[word][31:0]);
        room = room - 1;
      end
      while (state !== {{ ready }}) poll;
      access(1, ROUTE, {{ registers.route.mask("stream_in", "stream_out") }});
      {first_frame, send_end, first_result, check_end} = {frames, results, results, stop};
      while (checked != stop) poll;
    end
  endtask

  initial begin
    repeat (4) @(negedge clk);
    rst = 0;
    if (^vectors[{{ vector_count - 1 }}] === 1'bx) $fatal(1, "FAIL: {{ top }}_tb.hex is missing or cut short");
{% for edges in runs %}
    run({{ edges | join(", ") }});
{% endfor %}
    $display("PASS");
    $finish;
  end
endmodule
